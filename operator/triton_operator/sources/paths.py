"""Checks and filters the names in a store or an archive. They are untrusted, and must stay inside one folder."""

from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import chain, islice

from triton_operator.api.spec import Source
from triton_operator.errors import Reason, StallingError, invalid_artifact
from triton_operator.limits import Limits

MAX_SKIPPED = 1_000_000
"""How many excluded names a listing may have. They do not count against --max-files, so they need their own bound."""
ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.zst", ".zip")

_OS_METADATA = {"__MACOSX", ".DS_Store", "Thumbs.db"}
_MAX_NAME_BYTES = 255
# These leave room for the volume's own path below PATH_MAX, and for recursive walks.
_MAX_PATH_BYTES = 2048
_MAX_DEPTH = 64


def tidy(name: str) -> str:
    """Returns a path without its empty and `.` segments. The top folder becomes the empty string."""
    return "/".join(segment for segment in name.split("/") if segment not in ("", "."))


def size_of(stated: object) -> int:
    """Returns the size that a store's reply states, or raises ValueError if that is not a valid size."""
    if not isinstance(stated, int) or stated < 0:
        raise ValueError
    return stated


def require_safe(path: str, origin: str) -> None:
    encoded = path.encode(errors="surrogateescape")
    segments = encoded.split(b"/")
    if b".." in segments:
        problem = "has a .. segment, which could lead outside the model's folder"
    elif "\0" in path:
        problem = "has a NUL character"
    elif max(map(len, segments)) > _MAX_NAME_BYTES:
        problem = f"has a name longer than {_MAX_NAME_BYTES} bytes"
    elif len(encoded) > _MAX_PATH_BYTES or len(segments) > _MAX_DEPTH:
        problem = f"is longer than {_MAX_PATH_BYTES} bytes or deeper than {_MAX_DEPTH} folders"
    else:
        return
    raise invalid_artifact(f"{path[:300]!r} in {origin} {problem}. Rename it or leave it out.")


def is_os_metadata(path: str) -> bool:
    """Says whether a path is one of the files that macOS and Windows add to folders, such as .DS_Store."""
    return any(segment in _OS_METADATA or segment.startswith("._") for segment in path.split("/"))


def is_selected(path: str, source: Source) -> bool:
    if source.include and not _matches(path, source.include):
        return False
    return not is_excluded(path, source)


def is_excluded(path: str, source: Source) -> bool:
    return _matches(path, source.exclude)


def _matches(path: str, globs: Iterable[str]) -> bool:
    """Says whether a glob matches the path or a folder above it. `*` also matches `/`, as in the AWS CLI."""
    return any(
        fnmatchcase(f"/{path}/", f"/{spelling}/*")
        for glob in map(tidy, globs)
        for spelling in {glob, glob.replace("**/", ""), glob.replace("[", "[[]")}
    )


def _folders_in(files: Iterable[str], folders: Iterable[str]) -> Iterator[str]:
    seen = set()
    for folder in chain(folders, (path.rpartition("/")[0] for path in files)):
        while folder and folder not in seen:
            seen.add(folder)
            yield folder
            folder = folder.rpartition("/")[0]


def all_folders(files: Iterable[str], folders: Iterable[str]) -> list[str]:
    """Returns the given folders and all those that the paths imply, with each folder after its parent."""
    return sorted(_folders_in(files, folders))


def require_few_folders(limits: Limits, origin: str, files: Iterable[str], folders: Iterable[str]) -> None:
    """Raises if there are more folders than --max-files. It stops counting there, as deep paths imply very many."""
    if next(islice(_folders_in(files, folders), limits.max_files, None), None):
        raise too_many_files(limits, origin)


def require_no_clash(files: Collection[str], folders: Collection[str], origin: str) -> None:
    for folder in all_folders(files, folders):
        if folder in files:
            other = next((path for path in files if path.startswith(f"{folder}/")), f"{folder}/")
            raise invalid_artifact(
                f"{origin} has both {folder!r} and {other!r}, and one name cannot be a file and a folder. "
                "Remove or exclude one of them.",
            )


def require_within(limits: Limits, origin: str, *, files: int, size: int = 0) -> None:
    if files > limits.max_files:
        raise too_many_files(limits, origin)
    if size > limits.max_unpacked_bytes:
        raise StallingError(
            Reason.LIMIT_EXCEEDED,
            f"{origin} holds more than {limits.max_unpacked_bytes} bytes. "
            "Leave out what the model does not need, or raise --max-unpacked-bytes.",
        )


def too_many_files(limits: Limits, origin: str) -> StallingError:
    return StallingError(
        Reason.LIMIT_EXCEEDED,
        f"{origin} holds more than {limits.max_files} files or folders. "
        "Point source.uri at one model, leave out what it does not need, or raise --max-files.",
    )
