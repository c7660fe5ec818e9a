"""Decides where each member of an archive goes. Reads and writes nothing."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from triton_operator.api.spec import Source
from triton_operator.errors import invalid_artifact
from triton_operator.limits import Limits
from triton_operator.sources import paths

Kind = Literal["file", "folder", "symlink", "hardlink", "special"]

_MAX_LINK_HOPS = 40
# The names in a manifest or a layer may not have been checked yet, and the search takes quadratic time.
_MAX_WRAPPER_DEPTH = 64
# macOS adds a member for each file and folder.
_MEMBERS_PER_FILE = 4
# `zip -r m.zip ../m` keeps the dots, which tar drops when packing and unzip when unpacking.
_PARENTS_OF_A_FOLDER = re.compile(r"\A(\.\./)+(?=[^/]+/)")
_AT_THE_TOP = re.compile(r"(?P<folder>(?:[^/]+/)*?)(?P<name>config\.pbtxt|MLmodel|(?:[0-9]+/)?model\.[^/]+)")
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True, slots=True)
class Member:
    """One entry of an archive. `target` is where a link points."""

    index: int
    name: str
    kind: Kind
    size: int = 0
    target: str = ""


@dataclass(frozen=True)
class Extraction:
    """The files and the folders that unpacking an archive will write."""

    files: dict[str, Member]
    """For each path to write, the member that holds its bytes. Links are already resolved."""
    folders: tuple[str, ...]

    @property
    def size(self) -> int:
        return sum(member.size for member in self.files.values())


def plan(members: Iterable[Member], source: Source, limits: Limits) -> Extraction:
    entries, declared = _collect(members, source.shown, limits)
    wrapper = wrapper_of(entries, declared)
    files = {
        path.removeprefix(wrapper): _resolve(path, entries, source.shown)
        for path in entries
        if paths.is_selected(path.removeprefix(wrapper), source)
    }
    inside = (folder.removeprefix(wrapper) for folder in declared if folder.startswith(wrapper))
    result = Extraction(
        files, tuple(sorted(folder for folder in inside if paths.is_selected(folder, source)))
    )
    if not files:
        selection = " that include and exclude select" if entries else ""
        raise invalid_artifact(
            f"{source.shown} holds no files{selection}. Pack the model's files, or correct the source."
        )
    for path in (*files, *result.folders):
        if _UNDECODED.search(path):
            raise invalid_artifact(
                f"The name {path[:300]!r} in {source.shown} is not UTF-8. Rename it to ASCII, exclude it, "
                "or pack with a tool that writes UTF-8 names."
            )
    paths.require_within(limits, source.shown, files=len(files), size=result.size)
    paths.require_few_folders(limits, source.shown, files, result.folders)
    paths.require_no_clash(files, result.folders, source.shown)
    return result


def _collect(members: Iterable[Member], uri: str, limits: Limits) -> tuple[dict[str, Member], set[str]]:
    """Returns the files and folders of an archive. Limits apply as headers are read, so a bomb is never inflated."""
    entries: dict[str, Member] = {}
    folders: set[str] = set()
    size = 0
    for count, member in enumerate(members):
        name = member.name.replace("\\", "/")
        if re.match(r"[A-Za-z]:/|/+[^/]", name) or member.size < 0:
            raise invalid_artifact(
                f"{name[:300]!r} in {uri} has an absolute path or no valid size. "
                "Pack the archive from inside the model's folder."
            )
        path = paths.tidy(_PARENTS_OF_A_FOLDER.sub("", name))
        paths.require_safe(path, uri)
        if path and not paths.is_os_metadata(path):
            if member.kind == "folder" or name.endswith("/"):
                folders.add(path)
            elif member.kind == "hardlink":
                # A hard link refers to an earlier member. If tar is given a file twice, it links it to itself.
                entries[path] = entries.get(paths.tidy(member.target), member)
            else:
                entries[path] = member  # As with tar, a later member replaces an earlier one.
        size += member.size
        files = max(len(entries), len(folders), count // _MEMBERS_PER_FILE)
        paths.require_within(limits, uri, files=files, size=size)
    return entries, folders


def wrapper_of(files: Iterable[str], folders: Iterable[str]) -> str:
    """Returns the folder that encloses all the paths, ending in a slash, or "". Versions and SavedModels stay."""
    ways = [path.split("/", _MAX_WRAPPER_DEPTH)[:-1] for path in files]
    wrapper = ""
    others = [f"{folder}/" for folder in folders]
    for names in zip(*ways, strict=False):
        deeper = f"{wrapper}{names[0]}/"
        alone = len(set(names)) == 1 and all(deeper.startswith(o) or o.startswith(deeper) for o in others)
        if not alone or re.fullmatch(r"[0-9]+|model\.savedmodel", names[0]):
            break
        wrapper = deeper
    return wrapper


def model_folder(weights: Iterable[str], files: Iterable[str], source: Source) -> str:
    """Returns the folder of a packed project that holds its model, ending in a slash, or "" for the whole project.

    That is the folder of the weights, unless a folder above it has a file that marks the top of a model.
    """
    folder = wrapper_of(weights, ())
    for path in files:
        top = _AT_THE_TOP.fullmatch(path)
        if top and folder.startswith(top["folder"]) and not paths.is_excluded(top["name"], source):
            folder = top["folder"]
    return folder


def _resolve(path: str, entries: Mapping[str, Member], uri: str) -> Member:
    """Returns the regular member that a path leads to. Links are followed within the archive, never on the disk."""
    current = path
    for _ in range(_MAX_LINK_HOPS):
        member = entries.get(current)
        if member is None:
            break
        if member.kind == "file":
            return member
        if member.kind == "special":
            raise invalid_artifact(f"{path!r} in {uri} is a device or a pipe. Remove or exclude it.")
        base = posixpath.dirname(current) if member.kind == "symlink" else ""
        current = posixpath.normpath(posixpath.join(base, member.target.replace("\\", "/")))
    raise invalid_artifact(
        f"{path!r} in {uri} is a link to {entries[path].target[:300]!r}, which is not a file in the archive. "
        "Pack it with links followed (tar -h, or zip without -y), or exclude it."
    )
