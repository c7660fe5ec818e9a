"""What `validate` checks in each kind of path."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic.alias_generators import to_camel

from triton_operator import modelconfig
from triton_operator.api.manifests import STDIN, manifest_files, read_manifests
from triton_operator.api.resource import TritonModel
from triton_operator.api.spec import Check, Format, Source, Spec
from triton_operator.errors import ModelError
from triton_operator.limits import Limits
from triton_operator.managers.declared import shared_files
from triton_operator.managers.formats import MANAGERS, manager_for
from triton_operator.managers.layout import Layout, arrange
from triton_operator.managers.storage_info import ModelStorageInfo
from triton_operator.modelconfig import ModelConfig
from triton_operator.modelconfig.ensemble import LATEST
from triton_operator.modelconfig.problems import Problem
from triton_operator.modelconfig.validation import located, override_problems, problems
from triton_operator.pipeline.ownership import check_name
from triton_operator.repository.digest import FileEntry
from triton_operator.repository.record import CONFIG
from triton_operator.repository.tree import SourceTree
from triton_operator.sources.paths import is_litter, require_within

_LIMITS = Limits()
_BARE_SPEC = Spec(source=Source(uri="s3://unused"))
# A script beside other things does not make their folder a model.
_MODEL_SUFFIXES = tuple({suffix for manager in MANAGERS.values() for suffix in manager.suffixes} - {".py"})
_IGNORED_VERSION = re.compile("[0vV][0-9]+")


class Verdict(NamedTuple):
    subject: Path
    problems: list[str]


class _Model(NamedTuple):
    config: ModelConfig
    text: str
    versions: set[int]


def check(path: Path) -> list[Verdict]:
    try:
        if path == STDIN or not path.is_dir():
            is_config = ".pbtxt" in path.name.lower()
            return [_verdict(path, _config_problems if is_config else _manifest_problems)]
        if _is_model(path):
            return _check_models([path], is_repository=False)
        nothing = Verdict(path, [f"{path}: this folder holds no manifest, config or model"])
        return _check_folder(path) or [nothing]
    except OSError as error:
        return [Verdict(path, [f"{error.filename or path}: {error.strerror}"])]


def _verdict(subject: Path, find: Callable[[Path], Iterator[str]]) -> Verdict:
    found: list[str] = []
    try:
        found.extend(find(subject))
    except ModelError as error:
        found.append(error.message if error.message.startswith(str(subject)) else f"{subject}: {error}")
    except OSError as error:
        found.append(f"{error.filename or subject}: {error.strerror}")
    return Verdict(subject, found)


def _check_folder(folder: Path) -> list[Verdict]:
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    children = [path for path in entries if path.is_dir() and not is_litter(path.name)]
    models = list(filter(_is_model, children))
    verdicts = _check_models(models, is_repository=True)
    verdicts += [_verdict(path, _config_problems) for path in entries if path.suffix == ".pbtxt"]
    if manifest_files(folder) and (found := _check_manifests(folder)) is not None:
        verdicts.append(Verdict(folder, found))
    for child in sorted(set(children) - set(models)):
        below = [] if child.is_symlink() else _check_folder(child)
        if models and not below:
            below = [Verdict(child, [f"{child}: Triton takes every folder for a model, and this holds none"])]
        verdicts += below
    return verdicts


def _manifest_problems(path: Path) -> Iterator[str]:
    found = _check_manifests(path)
    yield from [f"{path}: this holds no TritonModel or Secret"] if found is None else found


def _check_manifests(path: Path) -> list[str] | None:
    """None if there is nothing to check."""
    manifests, found = read_manifests([path])
    claims: dict[str, TritonModel] = {}
    for model in manifests.models:
        document = manifests.document_of(model)
        here = ("spec", "modelName") if model.spec.model_name else ("metadata", "name")
        try:
            check_name(model.model_name)
        except ModelError as error:
            found.append(document.complaint(here, error.message))
        if (first := claims.setdefault(model.model_name, model)) is not model:
            problem = f"{first.metadata.owner} also serves {model.model_name!r}; give one another modelName"
            found.append(document.complaint(here, problem))
        for field, problem in _override_problems(model):
            steps = (to_camel(step) if isinstance(step, str) else step for step in field)
            found.append(document.complaint(("spec", "config", *steps), problem))
    return found if found or manifests.documents else None


def _override_problems(model: TritonModel) -> Iterator[Problem]:
    override = model.spec.config or {}
    if override.get("name", "") not in ("", model.model_name):
        yield Problem(("name",), f"the model is named {model.model_name!r}; use spec.modelName instead")
    if model.spec.source is None:  # so this is the whole config
        yield from problems(
            modelconfig.merge(ModelConfig(name=model.model_name, platform="ensemble"), override)
        )
    elif override and Check.CONFIG not in model.spec.skip_checks:
        yield from override_problems(override)


def _read_config(path: Path) -> tuple[ModelConfig, str]:
    text = modelconfig.read_text(path, _LIMITS, str(path))
    return modelconfig.parse(text, str(path)), text


def _config_problems(path: Path) -> Iterator[str]:
    config, text = _read_config(path)
    yield from located(problems(config), config, text, str(path))


def _is_model(folder: Path) -> bool:
    return any(
        re.fullmatch("[vV]?[0-9][0-9.]*", path.name)
        and not (path / CONFIG).exists()
        and not manifest_files(path)
        if path.is_dir()
        else path.name in (CONFIG, "model.py") or path.name.lower().endswith(_MODEL_SUFFIXES)
        for path in folder.iterdir()
    )


def _check_models(folders: list[Path], is_repository: bool) -> list[Verdict]:
    read: dict[str, _Model] = {}
    verdicts = [_verdict(folder, lambda path: _model_problems(path, read)) for folder in folders]
    if is_repository:
        for folder, found in verdicts:
            if not found:
                found += _verdict(folder, lambda path: _member_problems(path, read)).problems
    return verdicts


def _model_problems(folder: Path, read: dict[str, _Model]) -> Iterator[str]:
    tree, path = _tree(folder), folder / CONFIG
    for name in filter(_IGNORED_VERSION.fullmatch, tree.folders):
        yield f"{folder / name}: Triton ignores this folder; name it {int(name[1:])} if it is a version"
    for name in tree.files:
        if re.fullmatch(r"configs/[^/]+\.pbtxt", name):
            yield from _verdict(folder / name, _config_problems).problems
        elif CONFIG not in tree.files and name.lower().startswith(CONFIG):
            yield f"{folder / name}: Triton ignores this file; name it {CONFIG}"
    config, text = _read_config(path) if CONFIG in tree.files else (ModelConfig(), "")
    yield from located(problems(config), config, text, str(path))
    for name, size in modelconfig.initial_state_files(config):
        if (file := tree.files.get(os.path.normpath(name))) is None or file.size < size:
            yield f"{folder / name}: an initial_state needs this file, with at least {size} bytes"
    layout = arrange(tree, _BARE_SPEC, _LIMITS)
    read[folder.name] = _Model(config, text, modelconfig.served_versions(config, layout.versions))
    absolute = Path(os.path.abspath(folder))
    yield from located(_layout_problems(config, layout, absolute.name), config, text, str(path))
    if layout.numbered:
        check_name(absolute.name)
    if layout.format is Format.PYTHON and (folder / str(version := max(layout.versions))).is_dir():
        manager_for(layout.format, ModelStorageInfo(absolute.parent, absolute.name, version)).complete(config)


def _layout_problems(config: ModelConfig, layout: Layout, folder_name: str) -> Iterator[Problem]:
    present = {*layout.shared.files, *layout.shared.folders}
    for name, field, _ in shared_files(config):
        if field != "initial_state" and os.path.normpath(name) not in present:  # those are checked by size
            root = {"label_filename": "output", "model_warmup": "model_warmup"}.get(field, "parameters")
            yield Problem((root,), f"{field} needs {name!r} beside the versions; add it, or correct this")
    # Without version folders, this is a source that the operator will name and number.
    if layout.numbered and config.name not in ("", folder_name):
        yield Problem(("name",), f"{config.name!r} is not the folder's name; change or remove it")
    if layout.numbered and not modelconfig.served_versions(config, layout.versions):
        yield Problem(("version_policy",), f"serves none of the versions {sorted(layout.versions)}")


def _member_problems(folder: Path, read: Mapping[str, _Model]) -> Iterator[str]:
    config, text, _ = read[folder.name]
    found = []
    for index, step in enumerate(config.ensemble_scheduling.step):
        here, name, version = ("ensemble_scheduling", "step", index), step.model_name, step.model_version
        if not (folder.parent / name).is_dir():
            found.append(Problem(here, f"{name!r} is not in this repository"))
        elif name in read and version not in (LATEST, *read[name].versions):
            found.append(
                Problem(here, f"{name!r} serves no version {version}; model_version: -1 is the latest")
            )
    yield from located(found, config, text, str(folder / CONFIG))
    config.name = folder.name
    modelconfig.check_wiring(config, {name: model.config for name, model in read.items()})


def _tree(root: Path) -> SourceTree:
    """As if the folder were uploaded, which follows links. Nothing is hashed: no check needs a digest."""

    def fail(error: OSError) -> None:
        raise error

    files, folders = {}, []
    for parent, names, file_names in os.walk(root, onerror=fail, followlinks=True):
        names[:] = sorted(name for name in names if not is_litter(name) and name != ".git")
        folders += [Path(parent, name).relative_to(root).as_posix() for name in names]
        for path in (Path(parent, name) for name in sorted(file_names) if not is_litter(name)):
            if path.is_file():
                files[path.relative_to(root).as_posix()] = FileEntry(path.stat().st_size, "0" * 64)
        require_within(_LIMITS, str(root), files=max(len(files), len(folders)))
    return SourceTree(root, files, tuple(folders))
