"""The digest of a source's content, which status.sourceDigest shows and source.digest pins.

It is made from the digests that the transfer has taken of each file, so no file is read for it. docs/sources.md has
the same computation as a shell command, and users keep the result in their manifests: it must never change.
"""

from dataclasses import replace

from blake3 import blake3

from triton_operator.api.spec import Source
from triton_operator.cancellation import Cancellation
from triton_operator.errors import Reason, StallingError
from triton_operator.repository.digest import bare, has_digest
from triton_operator.repository.record import Revision
from triton_operator.repository.tree import SourceTree
from triton_operator.sources.checkpoint_files import spare_files
from triton_operator.sources.listing import SIGNATURE, Listing

# The Hub's store pulls neither of the first two, and a folder may be signed after its digest was noted.
_LEFT_OUT = ("README.md", ".gitattributes", SIGNATURE)
_MAX_NAMED = 10


def with_source_digest(
    tree: SourceTree, source: Source, listing: Listing, published: Revision | None, cancel: Cancellation
) -> SourceTree:
    """Returns a downloaded tree with its digest. Raises DigestMismatch if source.digest pins another.

    The files of a pinned source that the digest does not cover are deleted, so that they cannot affect what is served.
    A file that is already published with the same bytes stays, so that pinning a model makes no new version.
    """
    covered = _covered(tree, listing)
    lines = (f"{bare(tree.files[path].digest)}  {path}\0" for path in covered)
    digest = "blake3:" + blake3("".join(lines).encode(errors="surrogateescape")).hexdigest()
    require_pinned(source, digest, covered)
    uncovered = tree.files.keys() - covered if source.digest else set()
    dropped = {path for path in uncovered if not _is_published(tree, path, published, cancel)}
    for path in dropped:  # a converter is given the whole folder
        (tree.root / path).unlink()
    files = {path: entry for path, entry in tree.files.items() if path not in dropped}
    return replace(tree, files=files, source_digest=digest)


def require_pinned(source: Source, digest: str | None, covered: list[str] | None = None) -> None:
    """Raises DigestMismatch if source.digest is set and is not `digest`. The message lists the paths in `covered`."""
    if source.digest in (None, digest):
        return
    listed = ""
    if covered:
        more = f" and {len(covered) - _MAX_NAMED} more" if len(covered) > _MAX_NAMED else ""
        listed = f" The digest covers {', '.join(map(repr, covered[:_MAX_NAMED]))}{more}."
    raise StallingError(
        Reason.DIGEST_MISMATCH,
        f"{source.shown} has the digest {digest}, and source.digest is {source.digest}.{listed} "
        "Put the pinned files there and no others, or correct source.digest.",
    )


def _covered(tree: SourceTree, listing: Listing) -> list[str]:
    """Lists the paths that count, in the order of their bytes. If all would be left out, all count."""
    # A folder's listing has already left out a checkpoint's spare files, and an archive must get the same digest.
    spare = spare_files(tree.files) if listing.drop_unused and listing.is_packed else set()
    paths = tree.files.keys() - {*_LEFT_OUT, *spare} or tree.files.keys()
    return sorted(paths, key=lambda path: path.encode(errors="surrogateescape"))


def _is_published(tree: SourceTree, path: str, published: Revision | None, cancel: Cancellation) -> bool:
    if not (published and published.versions):
        return False
    entry = published.shared.get(path) or published.versions[published.number].files.get(path)
    return entry is not None and has_digest(tree.root / path, entry.digest, cancel)
