"""Unpacks the layers of an OCI artifact or image together, as if they were one archive."""

import io
import posixpath
import tarfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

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


def unpack_layers(
    blobs: Path, files: Sequence[RemoteFile], root: Path, source: Source, limits: Limits, cancel: Cancellation
) -> SourceTree:
    readers: list[tuple[tarfile.TarFile | None, Callable[[], IO[bytes]]]] = []
    members: list[Member] = []
    weights: list[Member] = []
    reading: tarfile.TarFile | None = None

    def open_member(member: Member) -> IO[bytes]:
        nonlocal reading
        tar, opener = readers[member.index]
        if reading and reading is not tar:
            _rewind(reading)
        reading = tar
        return opener()

    with ExitStack() as stack:
        try:
            for file in files:
                assert file.layer
                if file.layer.kind == "file":
                    layer = [Member(len(readers), file.layer.title, "file", file.size)]
                    readers.append((None, partial(io.FileIO, blobs / file.path)))
                else:
                    tar, listed = unpack.open_tar(
                        stack.enter_context((blobs / file.path).open("rb")), stack, limits, cancel
                    )
                    layer, size = [], 0
                    for member in listed:
                        size += member.size
                        paths.require_within(
                            limits, source.shown, files=len(readers) - paths.MAX_SKIPPED, size=size
                        )
                        layer.append(replace(member, index=len(readers)))
                        readers.append((tar, partial(unpack.tar_opener(tar), member)))
                    _rewind(tar)
                members = _overlay(members, layer) if file.layer.kind == "image" else members + layer
                weights += layer if file.layer.weights else ()
            if not members:
                raise invalid_artifact(
                    f"The image {source.shown} has nothing in /models. Copy the model there."
                )
            members = _of_the_model(members, weights, source)
            return unpack.extract(plan(members, source, limits), open_member, root, cancel)
        except unpack.DAMAGE as error:
            raise invalid_artifact(
                f"A layer of {source.shown} cannot be unpacked: {shortened(str(error), 300) or 'it is damaged'}. "
                "Push it again, as tar or tar.gz."
            ) from None


def _rewind(tar: tarfile.TarFile) -> None:
    """Frees the window of a layer's decompressor, which in zstd may take 128 MiB."""
    tar.fileobj.seek(0)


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
