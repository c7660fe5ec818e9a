"""YAML and JSON documents as kubectl reads them, with the line of every field."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import yaml

from triton_operator.modelconfig.problems import FieldPath, dotted

_TAG = "tag:yaml.org,2002:"
_MAX_DEPTH = 100
_MAX_ALIASED_VALUES = 100_000
_TRUE = "y|Y|yes|Yes|YES|true|True|TRUE|on|On|ON"
_FALSE = "n|N|no|No|NO|false|False|FALSE|off|Off|OFF"
_DIGITS = "-+.0123456789"
# Unlike PyYAML, kubectl takes 1e-4 for a number, y and n for booleans, and dates and 1:30 for text.
_PLAIN_SCALARS = (
    ("null", "|~|null|Null|NULL", ["", *"~nN"]),
    ("bool", f"{_TRUE}|{_FALSE}", "yYnNtTfFoO"),
    ("int", "[-+]?(0[xX][0-9a-fA-F_]{1,16}|0[bB][01_]+|0[oO]?[0-7_]+|0|[1-9][0-9_]{0,18})", _DIGITS),
    ("float", r"[-+]?(\.[0-9]+|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?", _DIGITS),
    ("non-finite", r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)", _DIGITS),
    ("merge", "<<", "<"),
)
_BLANK = re.compile(r"\s*")
# An escaped backslash is matched so that what follows it is not taken for an escape.
_UNLIKE_YAML = re.compile(r"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|[\x7f-\x9f\u2028\u2029]")
_HINTS = {
    "cannot start any token": "indent with spaces, not tabs, and quote text that starts with `, @ or %",
    "mapping values": "check the indentation, and that a plain space follows each ':' here and above",
}


class DocumentError(Exception):
    """A syntax error. The message starts with FILE:LINE, and never quotes the file, which may hold a Secret."""


@dataclass(frozen=True)
class Document:
    """One parsed document, with the YAML nodes from which an error can name the line of a field."""

    value: Any
    """Plain JSON values. Fields that are null are left out."""
    node: yaml.Node
    file: str
    first_line: int

    def child(self, step: str | int) -> "Document":
        return replace(self, value=self.value[step], node=self._find((step,))[1] or self.node)

    def complaint(self, path: FieldPath, problem: str) -> str:
        return f"{self.place(path)}: {dotted(path)}: {problem}" if path else f"{self.place(path)}: {problem}"

    def place(self, path: FieldPath) -> str:
        """Returns FILE:LINE for a field, or for its nearest parent if the document does not have the field."""
        return f"{self.file}:{self.first_line + self._find(path)[0].start_mark.line}"

    def _find(self, path: FieldPath) -> tuple[yaml.Node, yaml.Node | None]:
        label = node = self.node
        for step in path:
            if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
                label = node = node.value[step]
                continue
            pairs = node.value if isinstance(node, yaml.MappingNode) else []
            pair = next((pair for pair in pairs if pair[0].value == step), None)
            if pair is None:
                return label, None
            label, node = pair
        return label, node


class _Loader(yaml.CSafeLoader):
    """Parses YAML to a limited depth, and resolves no scalar by PyYAML's rules."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]
    _depth = 0

    # The C composer recurses without a limit, and these are its only hooks.
    def descend_resolver(self, parent: yaml.Node | None, index: object) -> None:
        self._depth += 1
        if parent and self._depth > _MAX_DEPTH:
            raise _refusal(parent, "this nests too deeply")

    def ascend_resolver(self) -> None:
        self._depth -= 1


for _name, _pattern, _initials in _PLAIN_SCALARS:
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(rf"(?:{_pattern})\Z"), list(_initials))


def read_documents(content: bytes, file: str) -> Iterator[Document]:
    """Yields the documents before a syntax error, then raises DocumentError."""
    try:
        pieces = list(_json_objects(content.decode("utf-8-sig")))
    except (ValueError, RecursionError):
        pieces = [(1, content)]
    for first_line, piece in pieces:
        converter = _Converter(len(piece) + _MAX_ALIASED_VALUES)
        try:
            for node in yaml.compose_all(piece, _Loader):
                yield Document(converter.value(node, 0), node, file, first_line)
        except yaml.MarkedYAMLError as error:
            raise DocumentError(_explained(error, file, first_line)) from None
        except yaml.reader.ReaderError as error:
            line = first_line + piece.count(b"\n", 0, error.position)
            problem = "this is not UTF-8 text; save the file as UTF-8"
            if "control" in error.reason and error.character:  # UTF-16 without a BOM is full of NULs
                problem = f"the control character U+{error.character:04X} is not allowed; remove it"
            raise DocumentError(f"{file}:{line}: {problem}") from None


def _explained(error: yaml.MarkedYAMLError, file: str, first_line: int) -> str:
    line = first_line + (error.problem_mark.line if error.problem_mark else 0)
    context = f" {error.context} at line {first_line + error.context_mark.line}" if error.context_mark else ""
    hint = next((f"; {hint}" for sign, hint in _HINTS.items() if sign in str(error.problem)), "")
    return f"{file}:{line}: {error.problem}{context}{hint}"


def _json_objects(text: str) -> Iterator[tuple[int, bytes]]:
    """Splits a stream of JSON values, and yields each with its first line, escaped so that it parses as YAML.

    YAML accepts JSON, except for several values in a row and for a few characters in strings.
    """
    decoder, position, line = json.JSONDecoder(), 0, 1
    while (blank := _BLANK.match(text, position)) and blank.end() < len(text):
        if text[blank.end()] not in "{[":
            raise ValueError("not JSON")
        end = decoder.raw_decode(text, blank.end())[1]
        piece = _UNLIKE_YAML.sub(_yaml_escape, text[blank.end() : end])
        yield line + blank[0].count("\n"), piece.encode()
        line, position = line + text.count("\n", position, end), end


def _yaml_escape(escape: re.Match[str]) -> str:
    character = json.loads(f'"{escape[0]}"')
    return f"\\U{ord(character):08x}"


def _refusal(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


class _Converter:
    """Turns YAML nodes into JSON values. It stops after `budget` values, since aliases can expand without end."""

    def __init__(self, budget: int) -> None:
        self._budget = budget

    def value(self, node: yaml.Node, depth: int) -> Any:
        self._budget -= 1
        if self._budget < 0 or depth > _MAX_DEPTH:
            raise _refusal(node, "aliases expand to too many values; write them out")
        if isinstance(node, yaml.MappingNode):
            return {key: value for key, value in self._mapping(node, depth).items() if value is not None}
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        try:
            return _scalar(node.tag.removeprefix(_TAG), node.value)
        except ValueError:
            raise _refusal(node, "JSON has no such number; write a finite one, or quote it") from None

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, value = self.value(key_node, depth + 1), self.value(value_node, depth + 1)
            if isinstance(key, dict | list):
                raise _refusal(key_node, "a key must be text; is this a template that was not filled in?")
            name = key if isinstance(key, str) else json.dumps(key)
            if key_node.tag == _TAG + "merge":
                for parent in value if isinstance(value, list) else [value]:
                    if not isinstance(parent, dict):
                        raise _refusal(key_node, "<< merges only mappings")
                    inherited = parent | inherited
            elif name in own:
                raise _refusal(key_node, "this key is given twice; keep one, or add a missing --- above")
            else:
                own[name] = value
        return inherited | own


def _scalar(kind: str, text: str) -> object:
    if kind == "null":
        return None
    if kind == "bool":
        return text in _TRUE.split("|")
    if kind == "int":
        digits = text.replace("_", "")
        return int(digits, 8 if re.fullmatch("[-+]?0[0-7]+", digits) else 0)
    if kind in ("float", "non-finite"):
        number = float(text.replace("_", ""))
        if math.isinf(number):  # an overflow, such as a digest of digits and one e
            return text
        return int(number) if number.is_integer() and abs(number) < 2**63 else number
    return text
