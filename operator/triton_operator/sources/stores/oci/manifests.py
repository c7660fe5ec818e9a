"""Decides which files a manifest stands for: those of an image, a ModelPack or KitOps artifact, or an ORAS one."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from oras.defaults import annotation_title

from triton_operator.api.spec import Source
from triton_operator.errors import invalid_artifact
from triton_operator.sources import paths
from triton_operator.sources.archives.members import model_folder, wrapper_of
from triton_operator.sources.store import Layer, RemoteFile, Resolved

Json = Mapping[str, Any]

DIGEST = re.compile(r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}")

_IMAGE_CONFIGS = (
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
)
_KITFILE = "application/vnd.kitops.modelkit.config.v1+json"
# cnai is ModelPack's earlier name.
_MODEL_LAYER = re.compile(r"application/vnd\.(?:cncf\.model|cnai\.model|kitops\.modelkit)\.([a-z.]+)\.v1\..+")
_WEIGHTS = ("weight", "weight.config", "model", "modelpart")
_NAMES = ("org.cncf.model.filepath", "org.cnai.model.filepath", annotation_title)
_TAR = re.compile(r"tar([.+](gzip|zstd))?$")
_IS_FOLDER = "io.deis.oras.content.unpack"


def preferred_image(index: Json) -> str:
    """Returns the digest of an index's best image: amd64 first, and last an attestation, whose platform is unknown."""

    def suitability(entry: Json) -> tuple[bool, bool, bool]:
        platform = entry.get("platform") or {}
        system = platform.get("os")
        return system != "unknown", system != "windows", platform.get("architecture") == "amd64"

    return _digest_of(max(index["manifests"], key=suitability))


def files_of(manifest: Json, source: Source, read_config: Callable[[str], Json]) -> Resolved:
    """Lists the layers to pull. `read_config` fetches the manifest's config by its digest, where that is needed."""
    layers, config = manifest["layers"], manifest.get("config") or {}
    if config.get("mediaType") == _KITFILE:
        _require_complete(read_config(_digest_of(config)), layers, source)
    is_image = _is_image(config, layers, read_config)
    # Without weights, the model is code, and KitOps files even its JSON under datasets.
    if not source.include and any(_role_of(layer) in _WEIGHTS for layer in layers):
        layers = [layer for layer in layers if _role_of(layer) != "dataset"]
    files = [_file(index, layer, is_image=is_image) for index, layer in enumerate(layers)]
    named = [
        (paths.tidy(f.layer.title), f.layer.weights) for f in files if f.layer and f.layer.kind == "file"
    ]
    if len(named) < len(files):
        return Resolved(files)
    # With nothing to unpack, each layer is a file of its own, which globs can leave out and an update can reuse.
    titles = [title for title, _ in named]
    folder = model_folder([title for title, weights in named if weights], titles, source) or wrapper_of(
        titles, ()
    )
    plain = [
        replace(file, path=title.removeprefix(folder) or "model", layer=None)
        for file, title in zip(files, titles, strict=True)
        if title.startswith(folder)
    ]
    return Resolved(plain, single=len(plain) == 1 and "/" not in plain[0].path)


def _is_image(config: Json, layers: Sequence[Json], read_config: Callable[[str], Json]) -> bool:
    """Tells an image from ORAS files. olot names layers too, and `oras push` may give files an image config."""
    if config.get("mediaType") not in _IMAGE_CONFIGS:
        return False
    if not all(map(_name_of, layers)):
        return True
    # A lone file is unpacked if it is an archive, whether the model is in /models or not.
    if len(layers) == 1 or any(map(_is_folder, layers)):
        return False
    rootfs = read_config(_digest_of(config)).get("rootfs") or {}
    return len(rootfs.get("diff_ids") or ()) == len(layers)


def _file(index: int, layer: Json, *, is_image: bool) -> RemoteFile:
    name, role, is_tar = _name_of(layer), _role_of(layer), _TAR.search(layer["mediaType"])
    if role and is_tar:
        content = Layer("folder", weights=role in _WEIGHTS)
    elif is_tar and (is_image or not name):
        content = Layer("image")
    elif name:
        content = Layer("folder" if _is_folder(layer) else "file", name, weights=role in _WEIGHTS)
    else:
        raise invalid_artifact(
            f"A layer of the type {layer['mediaType'][:100]!r} has no file name, and is not a tar file that is plain "
            "or compressed with gzip or zstd. Push an image, or push the files with oras, modctl or kit."
        )
    digest = _digest_of(layer)
    return RemoteFile(f"{index:06}", digest, paths.size_of(layer["size"]), digest, digest, layer=content)


def _require_complete(kitfile: Json, layers: Sequence[Json], source: Source) -> None:
    """Refuses a ModelKit whose layers alone would give a part of the model, or its files in the wrong folders."""
    model = kitfile.get("model") or {}
    if model.get("path") and "model" not in map(_role_of, layers):
        raise invalid_artifact(
            f"The ModelKit {source.shown} does not hold its model, but refers to {model['path'][:300]!r}. "
            "Run kit unpack, and pack the files with a model.path that is a file or a folder."
        )
    # Before a Kitfile had digests, the names in a layer were relative to the folder above the entry's path.
    entries = [model, *(model.get("parts") or ()), *(kitfile.get("code") or ()), *(kitfile.get("docs") or ())]
    parents = {paths.tidy(entry["path"]).rpartition("/")[0] for entry in entries if entry.get("path")}
    if len(parents) > 1 and not any(entry.get("digest") for entry in entries):
        raise invalid_artifact(
            f"The layers of the ModelKit {source.shown} do not name their folders. "
            "Run kit unpack, and pack the files again with a current release of kit."
        )


def _role_of(layer: Json) -> str | None:
    match = _MODEL_LAYER.fullmatch(layer["mediaType"])
    return match[1] if match else None


def _is_folder(layer: Json) -> bool:
    return bool(layer["annotations"].get(_IS_FOLDER) == "true")


def _name_of(layer: Json) -> str:
    return str(next(filter(None, map((layer.get("annotations") or {}).get, _NAMES)), ""))


def _digest_of(descriptor: Json) -> str:
    if not DIGEST.fullmatch(descriptor["digest"]):
        raise ValueError
    return str(descriptor["digest"])
