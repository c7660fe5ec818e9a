"""Finds what a model's code, settings and config refer to: its own numbered folder, and other models."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress

from triton_operator.api.spec import is_model_name
from triton_operator.formats.folders import Folder, Layout
from triton_operator.limits import MIB
from triton_operator.modelconfig import ModelConfig
from triton_operator.repository.tree import SourceTree

SETTINGS = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".txt", ".env", ".sh")
MAX_TEXT_BYTES = MIB
_MAX_CALLEES = 32
_JOINS = ("join", "joinpath", "Path", "PurePath")
# What stands in a path for a part that is computed.
_A_FOLDER, _ANYTHING = "\0", "\1"
_FOLDER_WORDS = re.compile("repo|model|dir|path|root|folder|base", re.IGNORECASE)


def who_names_folder(model: str, config: ModelConfig, tree: SourceTree, layout: Layout) -> str | None:
    """Names a file of the source that would lead somewhere else if its one version got another number."""
    ((number, version),) = layout.versions.items()
    entries = "|".join(map(re.escape, {path.partition("/")[0] for path in version.files})) or "(?!)"
    above = rf"(?:(?<![\w.-])(?:{re.escape(model)}|\.\.)|\}}|%s|DIRECTORY)"
    in_a_path = re.compile(rf"{above}/{number}(?![\w.-])|(?<![\w/.-])\.?/?{number}/(?:{entries})(?![\w.-])")

    def is_named(text: str) -> bool:
        return any(in_a_path.search(word) and "://" not in word for word in text.split())

    values = [each.string_value for each in config.parameters.values()]
    if any(map(is_named, [*values, *(output.label_filename for output in config.output)])):
        return "the config"
    for path, text in _texts(tree, version.files, layout.shared.files):
        if str(number) not in text:
            continue
        if not (code := _parse(text) if path.endswith(".py") else None):
            # Beside loose files, a path that leads to none of them only says where a run was saved.
            found = is_named(text) and bool(layout.numbered or re.search(rf"{number}/(?:{entries})", text))
        else:
            constants = _constants(code)
            found = any(map(is_named, _literals(code)))
            with suppress(RecursionError):
                found = found or any(_uses_number(node, number, constants) for node in ast.walk(code))
        if found:
            return path
    return None


def callees(config: ModelConfig, tree: SourceTree, version: Folder) -> tuple[str, ...]:
    """Guesses which models a Python model sends requests to. A name too many costs nothing."""
    stated, possible = [], []
    for path, text in _texts(tree, version.files):
        if path.endswith(".py") and "InferenceRequest" in text and (code := _parse(text)):
            keywords = (node for node in ast.walk(code) if isinstance(node, ast.keyword))
            stated += [text for each in keywords if each.arg == "model_name" for text in _literals(each)]
            possible += [*(each.string_value for each in config.parameters.values()), *_literals(code)]
    return tuple(filter(is_model_name, dict.fromkeys([*stated, *possible])))[:_MAX_CALLEES]


def _texts(tree: SourceTree, *folders: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for files in folders:
        for target, source in files.items():
            if target.endswith((".py", *SETTINGS)) and tree.files[source].size <= MAX_TEXT_BYTES:
                yield target, (tree.root / source).read_text(encoding="utf-8-sig", errors="replace")


def _parse(text: str) -> ast.AST | None:
    with (
        suppress(SyntaxError, ValueError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        return ast.parse(text)
    return None


def _literals(code: ast.AST) -> Iterator[str]:
    """Leaves out comments and docstrings, which lead nowhere."""
    idle = {id(node.value) for node in ast.walk(code) if isinstance(node, ast.Expr)}
    for node in ast.walk(code):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in idle:
            yield node.value


def _constants(code: ast.AST) -> dict[str, object]:
    return {
        ast.unparse(target): node.value.value
        for node in ast.walk(code)
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
        for target in node.targets
    }


def _uses_number(node: ast.AST, number: int, constants: Mapping[str, object]) -> bool:
    """Says whether an expression joins the number to a path, or compares Triton's model_version with it."""

    def value_of(part: ast.AST) -> object:
        return part.value if isinstance(part, ast.Constant) else constants.get(ast.unparse(part))

    def text(part: ast.AST) -> str:
        match part:
            case ast.Constant() | ast.Name() | ast.Attribute() if value_of(part) is not None:
                return str(value_of(part))
            case ast.FormattedValue(value=inner) | ast.Call(func=ast.Name(id="str"), args=[inner]):
                return text(inner)
            case ast.JoinedStr(values=values):
                return "".join(map(text, values))
            case ast.BinOp(op=ast.Add(), left=left, right=right):
                return text(left) + text(right)
            case ast.List(elts=parts) | ast.Tuple(elts=parts):
                return "/".join(map(text, parts))
        return _A_FOLDER if _FOLDER_WORDS.search(ast.unparse(part)) else _ANYTHING

    match node:
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)) if name in _JOINS:
            path = "/".join(map(text, node.args)).replace(_ANYTHING, _A_FOLDER)
        case ast.BinOp(op=ast.Div()) if not isinstance(value_of(node.right), int):
            path = f"{_A_FOLDER}/{text(node.right)}"
        case ast.BinOp(op=ast.Add()):
            path = text(node).replace(_ANYTHING, _A_FOLDER)
        case ast.JoinedStr():
            path = text(node).replace(f"{_ANYTHING}/{number}/", f"{_A_FOLDER}/{number}/")
        case ast.Compare() if "model_version" in _literals(node):
            return str(number) in map(text, (node.left, *node.comparators))
        case _:
            return False
    return bool(re.search(rf"{_A_FOLDER}/+{number}(/|$)", path))
