"""A fake of the Hugging Face Hub, for what the real one cannot be made to do: change, or turn a reader away."""

import hashlib
import re
from urllib.parse import unquote, urlencode

from dev.stores.fake import Answer, Asked, Fake, as_json, in_range

_LFS_FROM = 1 << 16
_PAGE = 3


class Hub(Fake):
    """Has one repository. Large files are redirected to `cdn`, which serves /cdn/ as this server does.

    As downloaders report of the real Hub, a redirect that was asked for with a Range is valid only for that range.
    """

    def __init__(self) -> None:
        super().__init__()
        self.cdn = self.endpoint
        self.token: str | None = None
        self.gated = False
        self.signs_any_range = True
        """Whether a redirect that was asked for without a Range is valid for every range."""
        self.signature = "of-the-cdn"
        """A change makes the earlier redirects expire."""
        self._commits: dict[str, dict[str, bytes]] = {}
        self._branches: dict[str, str] = {}

    def commit(self, files: dict[str, bytes], branch: str = "main") -> str:
        commit = self._branches[branch] = hashlib.sha1(str(len(self._commits)).encode()).hexdigest()
        self._commits[commit] = files
        return commit

    def answer(self, asked: Asked) -> Answer:
        if match := re.fullmatch(r"/cdn/(\w+)/(.*)", asked.path):
            signed_for = asked.query.get("range")
            fits = signed_for == asked.headers["range"] or (not signed_for and self.signs_any_range)
            if not fits or asked.query["Signature"] != self.signature:
                return Answer(403, b"Auth failed: invalid range")
            return in_range(asked, self._commits[match[1]][unquote(match[2])], {"etag": '"of-the-cdn"'})
        let_in = not self.token or asked.headers["authorization"] == f"Bearer {self.token}"
        match = re.fullmatch(
            r"(?:/api/models)?/org/name(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", asked.path
        )
        if not match or not (let_in or self.gated):
            return Answer(401, headers={"x-error-code": "RepoNotFound"})
        revision, path = unquote(match[2] or "main"), unquote(match[3] or "")
        commit = self._branches.get(revision, revision)
        if commit not in self._commits:
            return Answer(404, headers={"x-error-code": "RevisionNotFound"})
        files = self._commits[commit]
        if match[1] == "tree":
            return self._tree(asked, {name: each for name, each in files.items() if name.startswith(path)})
        if match[1] != "resolve":
            return as_json({"id": "org/name", "sha": commit, "gated": self.gated and "manual"})
        if not let_in:
            return Answer(403, headers={"x-error-code": "GatedRepo"})
        if len(files[path]) < _LFS_FROM:
            return in_range(asked, files[path], {})
        query = urlencode({"Signature": self.signature, "range": asked.headers.get("range", "")})
        return Answer(302, headers={"location": f"{self.cdn}/cdn/{commit}/{match[3]}?{query}"})

    def _tree(self, asked: Asked, files: dict[str, bytes]) -> Answer:
        start, entries = int(asked.query.get("cursor", 0)), []
        for name, content in list(files.items())[start : start + _PAGE]:
            blob = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
            lfs = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 133}
            entry = {"type": "file", "path": name, "size": len(content), "oid": blob}
            entries.append(entry | ({"lfs": lfs, "oid": "0" * 40} if len(content) >= _LFS_FROM else {}))
        following = f'<http://{asked.headers["host"]}{asked.path}?cursor={start + _PAGE}>; rel="next"'
        return as_json(entries, **({"link": following} if start + _PAGE < len(files) else {}))
