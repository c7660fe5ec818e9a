"""The digest of a source's content, which status.sourceDigest shows and source.digest pins.

It is made from the digests that the transfer has taken of each file, so no file is read for it. docs/sources.md has
the same computation as a shell command, and users keep the result in their manifests: it must never change.
"""

from blake3 import blake3

from triton_operator.api.spec import Source
from triton_operator.errors import Reason, StallingError
from triton_operator.repository.digest import bare
from triton_operator.repository.record import Files

# The Hub's store pulls neither of the first two, and a folder may be signed after its digest was noted.
_LEFT_OUT = ("README.md", ".gitattributes", "model.sig")
_MAX_NAMED = 10


def source_digest(files: Files) -> str:
    """Digests the paths and the bytes of a source's files, as they were pulled and unpacked."""
    lines = (f"{bare(files[path].digest)}  {path}\0" for path in _covered(files))
    return "blake3:" + blake3("".join(lines).encode(errors="surrogateescape")).hexdigest()


def require_pinned(source: Source, digest: str | None, files: Files | None = None) -> None:
    """Raises DigestMismatch if source.digest is set and is not `digest`. The message lists `files`, if given."""
    if source.digest in (None, digest):
        return
    listed = ""
    if files:
        names = _covered(files)
        more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
        listed = f" The digest covers {', '.join(map(repr, names[:_MAX_NAMED]))}{more}."
    raise StallingError(
        Reason.DIGEST_MISMATCH,
        f"{source.shown} has the digest {digest}, and source.digest is {source.digest}.{listed} "
        "Put the pinned files there and no others, or correct source.digest.",
    )


def _covered(files: Files) -> list[str]:
    """Lists the paths that count, in the order of their bytes. If all would be left out, all count."""
    paths = files.keys() - _LEFT_OUT or files.keys()
    return sorted(paths, key=lambda path: path.encode(errors="surrogateescape"))
