"""Unpacks the layers of an OCI artifact or image together, as if they were one archive."""

import io
import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import IO, cast

from triton_operator.api.spec import Source
from triton_operator.cancellation import Cancellation
from triton_operator.errors import invalid_artifact, shortened
from triton_operator.limits import Limits
from triton_operator.repository.tree import SourceTree
from triton_operator.sources import paths
from triton_operator.sources.archives import unpack
from triton_operator.sources.archives.members import Member, model_folder, plan
from triton_operator.sources.store import RemoteFile

_MODELS = "models/"
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"


class _Reader:
    """Reads layers, and keeps only one open. There may be thousands, and a zstd decompressor may take 128 MiB."""

    def __init__(self, stack: ExitStack, origin: str, limits: Limits, cancel: Cancellation) -> None:
        self._stack, self._origin, self._limits, self._cancel = stack, origin, limits, cancel
        self._places: list[tuple[Path, tarfile.TarInfo | None]] = []
        """For each member's index, its layer and its header. A layer that is a plain file has no header."""
        self._open: tuple[Path, tarfile.TarFile] | None = None

    def members_of(self, blob: Path, file: RemoteFile) -> list[Member]:
        """Lists the members of a layer, with indexes that follow those of the earlier layers."""
        assert file.layer
        if file.layer.kind == "file":
            self._places.append((blob, None))
            return [Member(len(self._places) - 1, file.layer.title, "file", file.size)]
        tar, listed = self._open_tar(blob)
        first, members, size = len(self._places), list[Member](), 0
        for member in listed:
            size += member.size
            index = first + member.index
            paths.require_within(self._limits, self._origin, files=index - paths.MAX_SKIPPED, size=size)
            members.append(replace(member, index=index))
        self._places += [(blob, header) for header in tar.getmembers()]
        return members

    def open(self, member: Member) -> IO[bytes]:
        blob, header = self._places[member.index]
        if not header:
            return io.FileIO(blob)
        tar = self._open[1] if self._open and self._open[0] == blob else self._open_tar(blob)[0]
        return cast(IO[bytes], tar.extractfile(header))

    def _open_tar(self, blob: Path) -> tuple[tarfile.TarFile, Iterator[Member]]:
        self._stack.close()
        file = self._stack.enter_context(blob.open("rb"))
        tar, members = unpack.open_tar(file, self._stack, self._limits, self._cancel)
        self._open = blob, tar
        return tar, members


def unpack_layers(
    blobs: Path, files: Sequence[RemoteFile], root: Path, source: Source, limits: Limits, cancel: Cancellation
) -> SourceTree:
    members: list[Member] = []
    weights: list[Member] = []
    with ExitStack() as stack:
        reader = _Reader(stack, source.shown, limits, cancel)
        try:
            for file in files:
                assert file.layer
                layer = reader.members_of(blobs / file.path, file)
                members = _overlay(members, layer) if file.layer.kind == "image" else members + layer
                weights += layer if file.layer.weights else ()
            if not members:
                raise invalid_artifact(
                    f"The image {source.shown} has nothing in /models. Copy the model there."
                )
            members = _of_the_model(members, weights, source)
            return unpack.extract(plan(members, source, limits), reader.open, root, cancel)
        except unpack.DAMAGE as error:
            raise invalid_artifact(
                f"A layer of {source.shown} cannot be unpacked: {shortened(str(error), 300) or 'it is damaged'}. "
                "Push it again, as tar or tar.gz."
            ) from None


def _of_the_model(members: list[Member], weights: list[Member], source: Source) -> list[Member]:
    """Leaves out the members of a ModelPack or a ModelKit that lie outside the model's folder."""

    def names(some: list[Member]) -> list[str]:
        return [paths.tidy(each.name) for each in some if each.kind != "folder"]

    folder = model_folder(names(weights), names(members), source)
    return [each for each in members if paths.tidy(each.name).startswith(folder)]


def _overlay(below: list[Member], layer: list[Member]) -> list[Member]:
    """Applies a layer's /models to the members of the earlier layers. A whiteout entry deletes an earlier member."""
    known, added, deleted, folders = {each.name: each for each in below}, [], [], set[str]()
    for member in layer:
        path = paths.tidy(member.name)
        folder, name = posixpath.split(path)
        if name.startswith(_WHITEOUT):
            deleted.append(
                posixpath.join(folder, "" if name == _OPAQUE else f"{name.removeprefix(_WHITEOUT)}/")
            )
        elif path.startswith(_MODELS):
            inside, target = path.removeprefix(_MODELS), _target(member, folder)
            # A hard link keeps its bytes when a later layer deletes their first name.
            linked = known.get(target) if member.kind == "hardlink" else None
            known[inside] = (
                replace(linked, name=inside) if linked else replace(member, name=inside, target=target)
            )
            added.append(known[inside])
            folders.update(map(str, PurePosixPath(inside, "x" if member.kind == "folder" else "").parents))
    files = {each.name for each in added if each.kind != "folder"}

    def stays(each: Member) -> bool:
        """Says whether an earlier member survives. A new folder replaces a file of its name, and the reverse."""
        return not (
            f"{_MODELS}{each.name}/".startswith(tuple(deleted))
            or (each.kind != "folder" and each.name in folders)
            or not files.isdisjoint(map(str, PurePosixPath(each.name, "x").parents))
        )

    return [*filter(stays, below), *added]


def _target(link: Member, folder: str) -> str:
    if link.kind == "hardlink":
        return paths.tidy(link.target).removeprefix(_MODELS)
    return posixpath.relpath(link.target, f"/{folder}") if link.target.startswith("/") else link.target
