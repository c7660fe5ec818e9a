"""Decides where each file of a source goes in the model's directory. It reads few files, and runs none."""

import posixpath
from collections.abc import Callable
from dataclasses import replace

from triton_operator import modelconfig
from triton_operator.api.spec import MAX_VERSION, Format, Spec
from triton_operator.errors import StallingError, invalid_artifact
from triton_operator.formats.base import SourceVersion
from triton_operator.formats.declared import declared_config
from triton_operator.formats.detection import detect
from triton_operator.formats.folders import Folder, Layout, block_python_cache
from triton_operator.formats.registry import FORMATS
from triton_operator.formats.versions import choose_versions
from triton_operator.limits import Limits
from triton_operator.modelconfig import ModelConfig
from triton_operator.repository.record import BYTECODE_CACHE, CONFIG, PYTHON_STUB, VERSION_FOLDER
from triton_operator.repository.tree import SourceTree

_ALWAYS_SHARED = ("configs", "warmup")


def arrange(tree: SourceTree | None, name: str, spec: Spec, limits: Limits) -> Layout:
    """Finds a source's config, versions and format, and returns their layout. An ensemble may have no `tree`."""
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
    numbers = _version_folders(everything, name, spec, config)
    if numbers:
        shared = _select(everything, lambda path: _top(path) not in numbers)
        versions = {int(number): _inside(everything, number) for number in sorted(numbers, key=int)}
    else:
        shared, only = _split_loose(everything, name, config, has_config=config_path is not None)
        versions = {1: only}
    _refuse_second_config(shared)
    # A bucket may keep the empty folder of a deleted version.
    if any(folder.files for folder in versions.values()):
        versions = {number: folder for number, folder in versions.items() if folder.files}

    layout = Layout(spec.format or Format.OTHER, config_path, shared, versions, numbered=bool(numbers))
    layout = choose_versions(layout, tree, name, spec, config, _top_folders(shared))
    if not (spec.format or declared is None):
        newest = layout.versions[layout.served[-1]].on_disk(tree)
        source = SourceVersion(newest, shared.files, config, tree.single_object, name, layout.numbered)
        layout = replace(layout, format=detect(source))
    layout = _place_files(layout, tree, config)
    manager = FORMATS[layout.format]
    return replace(
        layout,
        main_file=manager.main_file(config) if manager.takes_packages else "",
        shared=block_python_cache(layout.shared),
        versions={number: block_python_cache(folder) for number, folder in layout.versions.items()},
    )


def _place_files(layout: Layout, tree: SourceTree, config: ModelConfig) -> Layout:
    """Has the format check and rename the files.

    If an older version is faulty and the config has no version policy, only the newest version is served, as plain
    Triton would do.
    """
    manager = FORMATS[layout.format]
    try:
        return manager.place_files(layout, tree, config)
    except StallingError as error:
        if config.HasField("version_policy") or len(layout.served) == 1:
            raise
        note = f"Only version {layout.served[-1]} is served. {error}"
    return manager.place_files(
        replace(layout, served=layout.served[-1:], latest=1, notes=(note,)), tree, config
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


def _version_folders(source: Folder, model: str, spec: Spec, config: ModelConfig) -> set[str]:
    """Returns the names of the source's numbered folders, or none if those are only the data of a model at the top."""
    numbers = set(filter(VERSION_FOLDER.fullmatch, _top_folders(source)))
    usual = {manager.filename for manager in FORMATS.values()}
    endings = ("xml", "savedmodel", "graphdef", config.backend, model.partition(".")[2])
    sought = {*usual, _top(config.default_model_filename), *(f"model.{ending}" for ending in endings)}
    inside = {_top(path.partition("/")[2]) for path in source.files if _top(path) in numbers}
    if usual & source.files.keys() and not (spec.keeps_source_versions or sought & inside):
        return set()  # the model is at the top, so these folders are its data
    for number in numbers:
        if len(number) > len(str(MAX_VERSION)) or int(number) > MAX_VERSION:
            raise invalid_artifact(
                f"The source has a version {number}, above the highest, {MAX_VERSION}. Rename its folder."
            )
    return numbers


def _split_loose(source: Folder, name: str, config: ModelConfig, has_config: bool) -> tuple[Folder, Folder]:
    """Splits a source without version folders into the files beside the version and the files inside it."""
    wanted = {PYTHON_STUB, *(posixpath.normpath(file.path) for file in modelconfig.own_files(config, name))}
    wanted.update(_ALWAYS_SHARED if has_config else ())

    def is_shared(path: str) -> bool:
        return any(path == each or path.startswith(f"{each}/") for each in wanted)

    return _select(source, is_shared), _select(source, lambda path: not is_shared(path))


def _refuse_second_config(shared: Folder) -> None:
    for name in sorted(filter(CONFIG.startswith, map(_top, (*shared.files, *shared.folders)))):
        raise invalid_artifact(
            f"Triton would take {name!r} for a second {CONFIG}, and then ignore every change to the model. "
            "Rename it, move it into a version, or leave it out with source.exclude."
        )
