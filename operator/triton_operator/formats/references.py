"""Finds what a model's code, settings and config refer to: its own numbered folder, and other models."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress

from triton_operator.api.spec import is_model_name
from triton_operator.formats.folders import Folder
from triton_operator.limits import MIB
from triton_operator.modelconfig import ModelConfig
from triton_operator.repository.tree import SourceTree

SETTINGS = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".txt", ".env", ".sh")
MAX_TEXT_BYTES = MIB
_MAX_CALLEES = 32
_JOINS = ("join", "joinpath", "Path", "PurePath")


def who_names_folder(
    number: int, model: str, config: ModelConfig, tree: SourceTree, version: Folder, shared: Folder
) -> str | None:
    """Names a file of the source that would lead somewhere else if the version got another number."""
    entries = "|".join(map(re.escape, {path.partition("/")[0] for path in version.files})) or "(?!)"
    above = rf"(?:(?<![\w.-])(?:{re.escape(model)}|\.\.)|\}}|%s|DIRECTORY)"
    in_a_path = re.compile(rf"{above}/{number}(?![\w.-])|(?<![\w/.-])\.?/?{number}/(?:{entries})(?![\w.-])")

    def is_named(text: str) -> bool:
        return any(in_a_path.search(word) and "://" not in word for word in text.split())

    values = [each.string_value for each in config.parameters.values()]
    if any(map(is_named, [*values, *(output.label_filename for output in config.output)])):
        return "the config"
    for path, text in _texts(tree, version.files, shared.files):
        if str(number) not in text:
            continue
        if not (code := _parse(text) if path.endswith(".py") else None):
            found = is_named(text)
        else:
            found = any(map(is_named, _literals(code))) or any(
                _uses_number(node, number) for node in ast.walk(code)
            )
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


def _uses_number(node: ast.AST, number: int) -> bool:
    """Says whether an expression joins the number to a path, or compares Triton's model_version with it."""
    part = rf"/?{number}(/.*)?"
    match node:
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)) if name in _JOINS:
            operands = node.args
        case ast.BinOp(op=ast.Div()):
            operands = [node.right]
        case ast.BinOp(op=ast.Add()):
            operands, part = [node.right], rf"/{number}(/.*)?"
        case ast.JoinedStr():
            operands, part = node.values[1:], rf"/{number}/.*"
        case ast.Compare() if "model_version" in _literals(node):
            operands = [node.left, *node.comparators]
        case _:
            return False
    return any(
        isinstance(each, ast.Constant) and isinstance(each.value, str) and re.fullmatch(part, each.value)
        for each in operands
    )
