"""Where each file of a source goes in a model's folder. Reads little, and runs nothing."""

import posixpath
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from triton_operator import modelconfig
from triton_operator.api.spec import MAX_VERSION, Format, Spec
from triton_operator.errors import invalid_artifact
from triton_operator.inspection.elf import read_library
from triton_operator.limits import Limits
from triton_operator.managers import custom
from triton_operator.managers.content import Content, content_of
from triton_operator.managers.declared import backend_of, declared_config, shared_files
from triton_operator.managers.detection import detect, library_name, refuse_repository
from triton_operator.managers.formats import MANAGERS
from triton_operator.modelconfig import ModelConfig
from triton_operator.repository.record import BYTECODE_CACHE, CONFIG, VERSION_FOLDER
from triton_operator.repository.tree import SourceTree

# Triton reads a folder's leading digits as a version, unless they start with a zero.
_MISREAD = re.compile(r"(?!0.)\s*[+-]?[0-9].*", re.DOTALL)
_PYTHON_STUB = "triton_python_backend_stub"
_ALWAYS_SHARED = ("configs", "warmup")


@dataclass(frozen=True)
class Folder:
    files: dict[str, str] = field(default_factory=dict)
    """From a path in this folder to one in the source."""
    folders: tuple[str, ...] = ()
    empty_files: tuple[str, ...] = ()


@dataclass(frozen=True)
class Layout:
    format: Format
    config: str | None
    """The bundled config's path in the source."""
    shared: Folder
    """What lies beside the versions, except the config."""
    versions: dict[int, Folder]
    numbered: bool
    """The source has version folders. Otherwise its only version is listed as 1."""


def arrange(tree: SourceTree | None, spec: Spec, limits: Limits) -> Layout:
    if tree is None:
        return Layout(Format.ENSEMBLE, None, Folder(), {1: Folder()}, numbered=False)
    is_config = (lambda path: path.endswith(".pbtxt")) if tree.single_object else CONFIG.__eq__
    config_path = next(filter(is_config, tree.files), None)
    text = None if config_path is None else modelconfig.read_text(tree.root / config_path, limits)
    declared = declared_config(text, spec)
    config = ModelConfig() if declared is None else declared
    everything = _select(
        Folder({path: path for path in tree.files}, tree.folders),
        lambda path: path != config_path and BYTECODE_CACHE not in path.split("/"),
    )
    numbers = _version_folders(everything)
    if numbers:
        shared = _select(everything, lambda path: _top(path) not in numbers)
        versions = {int(number): _inside(everything, number) for number in numbers}
    else:
        shared, only = _split_loose(everything, config, has_config=config_path is not None)
        versions = {1: only}
    _refuse_misread(shared)

    if any(folder.files for folder in versions.values()):  # an emptied version may leave its folder's marker
        versions = {number: folder for number, folder in versions.items() if folder.files}
    if 0 in versions:
        if len(versions) > 1:
            raise invalid_artifact(
                "The source has a version 0, and versions start at 1. Renumber or exclude it."
            )
        versions = {1: versions[0]}
    newest = versions[max(versions)]
    if spec.format or declared is None:
        kind = spec.format or Format.OTHER
    elif tree.single_object and any(content_of(tree.root / p) is Content.LIBRARY for p in newest.files):
        kind = Format.CUSTOM
    else:
        kind = detect(_paths(newest, tree), shared.files, config)

    if _PYTHON_STUB in tree.files and kind in (Format.PYTHON, Format.PYTORCH):
        raise invalid_artifact(
            f"The source has its own {_PYTHON_STUB}, and files are published without the executable bit. "
            "Install it in Triton's image, and leave it out with source.exclude."
        )

    layout = Layout(kind, config_path, shared, dict(sorted(versions.items())), numbered=bool(numbers))
    if kind is Format.ENSEMBLE:
        layout = replace(layout, versions={max(versions): Folder()})
    elif kind is Format.CUSTOM:
        layout = _name_libraries(layout, tree, config)
    else:
        layout = _name_models(layout, tree, config)
    return replace(
        layout,
        shared=_block_python_cache(layout.shared),
        versions={number: _block_python_cache(folder) for number, folder in layout.versions.items()},
    )


def _top(path: str) -> str:
    return path.partition("/")[0]


def _top_folders(folder: Folder) -> set[str]:
    return {_top(path) for path in folder.files if "/" in path} | set(map(_top, folder.folders))


def _select(folder: Folder, keep: Callable[[str], bool]) -> Folder:
    files = {target: source for target, source in folder.files.items() if keep(target)}
    return Folder(files, tuple(filter(keep, folder.folders)))


def _inside(folder: Folder, name: str) -> Folder:
    below = _select(folder, lambda path: path.startswith(f"{name}/"))
    files = {target.partition("/")[2]: source for target, source in below.files.items()}
    return Folder(files, tuple(path.partition("/")[2] for path in below.folders))


def _paths(folder: Folder, tree: SourceTree) -> dict[str, str]:
    return {target: f"{tree.root}/{source}" for target, source in folder.files.items()}


def _version_folders(source: Folder) -> set[str]:
    numbers = set(filter(VERSION_FOLDER.fullmatch, _top_folders(source)))
    usual = {manager.filename for manager in MANAGERS.values()}
    if usual & source.files.keys() and not any(
        f"{n}/{name}" in source.files for n in numbers for name in usual
    ):
        return set()  # the model is at the top, so these folders are its data
    for number in numbers:
        if len(number) > len(str(MAX_VERSION)) or int(number) > MAX_VERSION:
            raise invalid_artifact(
                f"The source has a version {number}, above the highest, {MAX_VERSION}. Rename its folder."
            )
    return numbers


def _split_loose(source: Folder, config: ModelConfig, has_config: bool) -> tuple[Folder, Folder]:
    wanted = {posixpath.normpath(file.path) for file in shared_files(config)}
    wanted.update(_ALWAYS_SHARED if has_config else ())

    def is_shared(path: str) -> bool:
        return any(path == name or path.startswith(f"{name}/") for name in wanted)

    return _select(source, is_shared), _select(source, lambda path: not is_shared(path))


def _refuse_misread(shared: Folder) -> None:
    for name in sorted(filter(_MISREAD.fullmatch, _top_folders(shared))):
        raise invalid_artifact(
            f"Triton would take the folder {name!r} for a version, and fail to load it. "
            "Rename it, or leave it out with source.exclude."
        )
    for name in sorted(filter(CONFIG.startswith, map(_top, (*shared.files, *shared.folders)))):
        raise invalid_artifact(
            f"Triton would take {name!r} for a second {CONFIG}, and then ignore every change to the model. "
            "Rename it, move it into a version, or leave it out with source.exclude."
        )


def _where(layout: Layout, number: int) -> str:
    return f"Version {number} of the source" if layout.numbered else "The source"


def _renamed(folder: Folder, old: str, new: str) -> Folder:
    others = {target: source for target, source in folder.files.items() if target != old}
    return replace(folder, files={**others, new: folder.files[old]})


def _name_models(layout: Layout, tree: SourceTree, config: ModelConfig) -> Layout:
    """A lone model file of another name gets the name that Triton looks for."""
    manager = MANAGERS[layout.format]
    required = manager.required_files(config)
    if tree.single_object and not required and config.default_model_filename:
        required = [manager.main_file(config)]
    versions = {}
    for number, folder in layout.versions.items():
        for index, name in enumerate(required):
            if name in folder.files or f"{name}/{manager.filename}" in folder.files:
                continue
            suffixes = MANAGERS[Format.TORCHSCRIPT].suffixes if index else manager.suffixes
            top = [path for path in folder.files if "/" not in path and path not in required]
            lone = top if len(folder.files) == 1 else [p for p in top if p.lower().endswith(suffixes)]
            if len(lone) == 1:
                folder = _renamed(folder, lone[0], name)
            elif not layout.numbered and not top:
                refuse_repository(folder.files)
        manager.check_files(_paths(folder, tree), config, _where(layout, number))
        versions[number] = folder
    return replace(layout, versions=versions)


def _name_libraries(layout: Layout, tree: SourceTree, config: ModelConfig) -> Layout:
    def find(names: Collection[str]) -> str | None:
        return next(iter(names), None) if tree.single_object else library_name(names, config)

    folders: dict[int | None, Folder] = {None: layout.shared}
    folders.update(layout.versions.items())
    found = {key: name for key, folder in folders.items() if (name := find(folder.files))}
    for number in layout.versions:
        if number not in found and None not in found:
            raise custom.missing_library(_where(layout, number), config.backend)
    named = custom.LIBRARY.fullmatch(found.get(max(layout.versions)) or found[None])
    backend = backend_of(config) or (named["backend"] if named else "")
    sources = [folders[key].files[name] for key, name in found.items()]
    target = custom.published_name(backend, (tree.files[source].digest for source in sources))
    if not custom.LIBRARY.fullmatch(target) or not backend:
        raise invalid_artifact(
            f"{sources[0]} needs a backend name of letters, digits, '_', '.' and '-'. "
            "Set spec.config.backend, or name the file libtriton_BACKEND.so."
        )
    for source in sources:
        read_library(tree.root / source, source)
    folders.update({key: _renamed(folders[key], name, target) for key, name in found.items()})
    return replace(
        layout, shared=folders[None], versions={number: folders[number] for number in layout.versions}
    )


def _block_python_cache(folder: Folder) -> Folder:
    """Python would write its cache into the model's folder, and Triton reload the model for that."""
    parents = {posixpath.dirname(path) for path in folder.files if path.endswith(".py")}
    return replace(
        folder, empty_files=tuple(sorted(posixpath.join(path, BYTECODE_CACHE) for path in parents))
    )
