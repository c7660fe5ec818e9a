"""Finds what a model's code, settings and config refer to: the model's own folder, other models, and libraries."""

import ast
import sys
from collections.abc import Collection, Iterator, Mapping

from triton_operator.api.spec import is_model_name
from triton_operator.formats import written_paths
from triton_operator.formats.folders import Folder, Layout
from triton_operator.formats.written_paths import (
    SOME_FOLDER,
    SOME_TEXT,
    SOME_VERSION,
    FileText,
    Mention,
    Script,
    literals,
)
from triton_operator.modelconfig import ModelConfig
from triton_operator.repository.tree import SourceTree

_MAX_CALLEES = 32
# How a component ends if something fills it in with a folder: code, str.format, a shell, or Triton.
_FILLED_IN = (SOME_FOLDER, SOME_VERSION, "}", "%s", "DIRECTORY")
_CPU_LIBRARIES = frozenset(
    (
        *sys.stdlib_module_names,
        *("triton_python_backend_utils", "numpy", "scipy", "pandas", "sklearn", "joblib", "skops"),
        *("xgboost", "lightgbm", "PIL", "cv2", "tokenizers", "sentencepiece", "yaml"),
    )
)


def who_names_folder(model: str, config: ModelConfig, tree: SourceTree, layout: Layout) -> str | None:
    """Names a file of the source that would break if the source's only version got another number."""
    ((number, version),) = layout.versions.items()
    entries = {path.partition("/")[0] for path in version.files}

    def names_version(text: FileText) -> list[Mention]:
        return [each for each in text.mentions(str(number)) if _is_version_folder(each, model, entries)]

    values = [each.string_value for each in config.parameters.values()]
    if names_version(FileText("\n".join([*values, *(output.label_filename for output in config.output)]))):
        return "the config"
    for path, text in _texts(tree, str(number), version.files, layout.shared.files):
        found = names_version(text)
        if isinstance(text, Script):
            if found or _compares_version(text, number):
                return path
        # Beside loose files, a path that leads to none of them only says where a training run was saved.
        elif any(layout.numbered or _leads_to(each, entries) for each in found):
            return path
    return None


def written_parent(mention: Mention) -> str | None:
    """Returns the folder above a mentioned name, if the path starts at the root and is written out in full."""
    parent = "/".join(mention.before)
    is_whole = parent.startswith("/") and not any(
        sign in parent for sign in (SOME_FOLDER, SOME_VERSION, SOME_TEXT, "{", "%", "$")
    )
    return f"/{parent.lstrip('/')}" if is_whole else None


def leads_into_model(mention: Mention, entries: Collection[str]) -> bool:
    """Says whether a path goes on from the model's name to a version, or to one of the entries beside the versions."""
    return _leads_to(mention, {*entries, SOME_VERSION, "{}", "%s", "%d"})


def callees(config: ModelConfig, tree: SourceTree, version: Folder) -> tuple[str, ...]:
    """Guesses which models a Python model sends requests to. A wrong guess only costs a needless retry."""
    stated, possible = [], []
    for _, script in _texts(tree, "InferenceRequest", version.files):
        if isinstance(script, Script):
            keywords = (node for node in ast.walk(script.tree) if isinstance(node, ast.keyword))
            stated += [text for each in keywords if each.arg == "model_name" for text in literals(each)]
            possible += [*(each.string_value for each in config.parameters.values()), *literals(script.tree)]
    return tuple(filter(is_model_name, dict.fromkeys([*stated, *possible])))[:_MAX_CALLEES]


def computes_on_cpu(tree: SourceTree, *folders: Folder) -> bool:
    """Says whether a Python model calls no other model, and imports only libraries that do not round as a GPU does."""
    files = [folder.files for folder in folders]
    scripts = [path.removesuffix(".py") for each in files for path in each if path.endswith(".py")]
    known = _CPU_LIBRARIES.union(*(path.split("/") for path in scripts))
    return not any(_texts(tree, "InferenceRequest", *files)) and all(
        isinstance(text, Script) and known.issuperset(_imported_packages(text))
        for path, text in _texts(tree, "import", *files)
        if path.endswith(".py")
    )


def _imported_packages(script: Script) -> Iterator[str]:
    for node in ast.walk(script.tree):
        if isinstance(node, ast.Import):
            yield from (each.name.partition(".")[0] for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _texts(tree: SourceTree, wanted: str, *folders: Mapping[str, str]) -> Iterator[tuple[str, FileText]]:
    """Reads the scripts and settings files that contain `wanted`."""
    for files in folders:
        for target, source in files.items():
            if written_paths.is_searched(target, tree.files[source].size):
                content = (tree.root / source).read_bytes()
                if wanted.encode() in content:
                    yield target, written_paths.read(target, content)


def _leads_to(mention: Mention, entries: Collection[str]) -> bool:
    return next(filter(None, mention.after), None) in entries


def _is_version_folder(mention: Mention, model: str, entries: Collection[str]) -> bool:
    """Says whether a number in a path is the model's version folder. `entries` are the names in that folder."""
    parent = next(filter(None, reversed(mention.before)), ".")
    if parent in (model, "..") or parent.endswith(_FILLED_IN):
        return True
    return (
        bool(mention.after) if parent.endswith(SOME_TEXT) else parent == "." and _leads_to(mention, entries)
    )


def _compares_version(script: Script, number: int) -> bool:
    """Says whether a script compares the model_version that Triton gives it with this number."""
    return any(
        str(script.value_of(side)) == str(number)
        for node in ast.walk(script.tree)
        if isinstance(node, ast.Compare) and "model_version" in literals(node)
        for side in (node.left, *node.comparators)
    )
