"""A web server with the habits and the gaps that real ones have. Like many, it has no HEAD."""

import base64
import hashlib

from dev.stores.fake import Answer, Asked, Fake, in_range


class WebServer(Fake):
    def __init__(self) -> None:
        super().__init__()
        self.files: dict[str, bytes | Answer] = {}
        self.authorization: str | None = None
        self.features = {"ranges", "etag", "length", "digest"}

    def answer(self, asked: Asked) -> Answer:
        if self.authorization and asked.headers["authorization"] != self.authorization:
            return Answer(401)
        content = self.files.get(asked.path, Answer(404))
        if isinstance(content, Answer):
            return content
        digest = hashlib.sha256(content).digest()
        offered = {
            "etag": ("etag", f'W/"{digest.hex()[:12]}"'),
            "time": ("last-modified", f"Mon, 01 Jan 2024 00:{digest[0] % 60:02}:{digest[1] % 60:02} GMT"),
            "digest": ("repr-digest", f"sha-256=:{base64.b64encode(digest).decode()}:"),
        }
        headers = dict(offered[feature] for feature in offered.keys() & self.features)
        if "ranges" in self.features:
            return in_range(asked, content, headers)
        return Answer(200, content, headers, sized="length" in self.features)
