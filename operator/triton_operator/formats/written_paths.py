"""Finds the paths that are written in a model's Python code, its settings files and its config's parameters.

Nothing is run. In Python, the pieces of a path are put together as far as the source shows them, so that
`os.path.join(ROOT, "ranker", "1")` is found as well as a whole path in one string. Comments and docstrings lead
nowhere, and are left out.
"""

import ast
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass

from triton_operator.limits import MIB

_SETTINGS = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".txt", ".env", ".sh")
_MAX_TEXT_BYTES = MIB

# Each of these stands in a path for a piece that the code computes.
SOME_FOLDER, SOME_VERSION, SOME_TEXT = "\0", "\1", "\2"
_FOLDER_WORDS = re.compile("repo|model|dir|path|root|folder|base", re.IGNORECASE)
_JOINS = ("join", "joinpath", "Path", "PurePath")
_MAX_PIECES = 64
_URI_OR_WORD = re.compile(r"""(?P<uri>[a-z][\w+.-]*:/(?!//)[^\s"']*)|[^\s"'=,:;()\[\]]+""")


def is_searched(file: str, size: int) -> bool:
    """Says whether a file is a script or a settings file, and small enough to look for paths in."""
    return file.endswith((".py", *_SETTINGS)) and size <= _MAX_TEXT_BYTES


@dataclass(frozen=True)
class Mention:
    """A place where some name is one whole component of a path."""

    before: tuple[str, ...]
    """The components before the name. The first is empty if the path starts with a slash."""
    after: tuple[str, ...]
    node: ast.expr | None
    """The string or the variable that holds the name. None in a text that is not Python."""
    offset: int
    """Where the name starts in the value of `node`, or else in the text."""


class FileText:
    """A settings file or a parameter's value, in which any word may be a path."""

    def __init__(self, text: str) -> None:
        self._text = text

    def mentions(self, name: str) -> Iterator[Mention]:
        for before, after, offset in _components(self._text, name):
            yield Mention(before, after, None, offset)

    def renamed(self, mentions: Sequence[Mention], old: str, new: str) -> str:
        """Returns the text with `new` in place of the name `old` at these mentions."""
        return _replaced(self._text, {each.offset for each in mentions}, old, new)


# A piece of a path: its text, and the string or variable that has exactly that text, if there is one.
_Piece = tuple[str, ast.expr | None]


class Script(FileText):
    """Python source, in which only strings, and expressions that join them, are paths."""

    def __init__(self, text: str, tree: ast.AST) -> None:
        super().__init__(text.removeprefix("\ufeff"))
        self.tree = tree
        assigned = [
            (ast.unparse(target), node.value)
            for node in ast.walk(tree)
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value
            for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
        ]
        times = Counter(name for name, _ in assigned)
        self._constants = {name: node.value for name, node in assigned if isinstance(node, ast.Constant)}
        self._unfolded = {name: node for name, node in assigned if times[name] == 1}
        self._folded: dict[str, list[_Piece] | None] = {}

    def value_of(self, node: ast.AST) -> object:
        """Returns the value of a literal, or of a variable that is set to one. Otherwise returns None."""
        if isinstance(node, ast.Name | ast.Attribute):
            return self._constants.get(ast.unparse(node))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "str" and len(node.args) == 1:
            return self.value_of(node.args[0])
        return node.value if isinstance(node, ast.Constant) else None

    def mentions(self, name: str) -> Iterator[Mention]:
        if name not in self._text:
            return
        for pieces in self._paths():
            for before, after, offset in _components("".join(text for text, _ in pieces), name):
                for text, node in pieces:
                    if 0 <= offset <= len(text) - len(name):
                        yield Mention(before, after, node, offset)
                    offset -= len(text)

    def renamed(self, mentions: Sequence[Mention], old: str, new: str) -> str:
        """Returns the source with `new` in place of the name `old` at these mentions. Lines keep their numbers."""
        offsets: dict[ast.expr, set[int]] = defaultdict(set)
        for mention in mentions:
            if mention.node:
                offsets[mention.node].add(mention.offset)
        replacements: dict[int, ast.expr] = {}
        for node, places in offsets.items():
            value = str(self.value_of(node))
            replacement: ast.expr = ast.Constant(_replaced(value, places, old, new))
            if not isinstance(node, ast.Constant):  # the variable may have another value by then
                unchanged = ast.Compare(deepcopy(node), [ast.Eq()], [ast.Constant(value)])
                replacement = ast.IfExp(unchanged, replacement, deepcopy(node))
            replacements[id(node)] = replacement
        lines = self._text.encode().splitlines(keepends=True)
        targets = sorted(_outermost(self.tree, replacements), key=lambda node: (node.lineno, node.col_offset))
        for node in reversed(targets):
            # deepcopy takes whatever its memo has for an object, and so puts the replacements in.
            _splice(lines, node, ast.unparse(deepcopy(node, dict(replacements))))
        return b"".join(lines).decode()

    def _paths(self) -> Iterator[list[_Piece]]:
        """Yields each expression that may be a path, but not the strings that it is made of."""
        seen: set[ast.AST] = {node.value for node in ast.walk(self.tree) if isinstance(node, ast.Expr)}
        seen = {node for node in seen if isinstance(node, ast.Constant)}
        for node in ast.walk(self.tree):  # outer expressions come first
            if node not in seen and isinstance(node, ast.expr):
                with suppress(RecursionError):
                    if isinstance(node, ast.Constant) and isinstance(node.value, str):
                        yield [(node.value, node)]
                    elif pieces := self._joined(node, seen):
                        yield pieces

    def _joined(self, node: ast.expr, seen: set[ast.AST]) -> list[_Piece] | None:
        """Returns the pieces of an expression that joins strings or paths, or None for any other expression."""
        match node:
            case ast.Call(func=ast.Attribute(attr="joinpath", value=folder)):
                parts, separator = [folder, *node.args], "/"
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)) if name in _JOINS:
                parts, separator = _arguments(node), "/"
            case ast.BinOp(op=ast.Div()) if not self._is_number(node.right):
                parts, separator = [node.left, node.right], "/"
            case ast.BinOp(op=ast.Add()):
                parts, separator = [node.left, node.right], ""
            case ast.JoinedStr():
                parts, separator = node.values, ""
            case _:
                return None
        pieces: list[_Piece] = []
        for part in parts:
            pieces += [*([(separator, None)] if pieces else []), *self._pieces(part, seen)]
        if not isinstance(node, ast.JoinedStr):  # which is as often a message
            pieces = [(SOME_FOLDER if text == SOME_TEXT else text, source) for text, source in pieces]
        return pieces

    def _is_number(self, node: ast.expr) -> bool:
        return isinstance(self.value_of(node), int | float) and not isinstance(node, ast.Call)

    def _pieces(self, node: ast.expr, seen: set[ast.AST]) -> list[_Piece]:
        match node:
            case ast.FormattedValue(value=inner) | ast.Call(func=ast.Name(id="str"), args=[inner]):
                return self._pieces(inner, seen)
        if (value := self.value_of(node)) is not None:
            seen.add(node)
            return [(str(value), node if isinstance(value, str) else None)]
        if pieces := self._joined(node, seen):
            seen.add(node)
            return pieces
        source = ast.unparse(node)
        if definition := self._unfolded.pop(source, None):  # popped, so that a variable never includes itself
            self._folded[source] = self._joined(definition, set())
        if (pieces := self._folded.get(source)) and len(pieces) <= _MAX_PIECES:
            return pieces
        if "model_version" in source:
            return [(SOME_VERSION, None)]
        return [(SOME_FOLDER if _FOLDER_WORDS.search(source) else SOME_TEXT, None)]


def read(file: str, content: bytes) -> FileText:
    """Reads a file for its paths. A script that this Python cannot parse is read as plain text."""
    text = content.decode(errors="surrogateescape")
    if file.endswith(".py"):
        with (
            suppress(SyntaxError, ValueError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            return Script(text, ast.parse(text.removeprefix("\ufeff")))
    return FileText(text)


def literals(code: ast.AST) -> Iterator[str]:
    """Yields the strings in some code, except its docstrings."""
    docstrings = {id(node.value) for node in ast.walk(code) if isinstance(node, ast.Expr)}
    for node in ast.walk(code):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in docstrings:
            yield node.value


def _components(text: str, name: str) -> Iterator[tuple[tuple[str, ...], tuple[str, ...], int]]:
    """Yields the components before and after `name`, and its offset, wherever a path in the text has it."""
    for word in _URI_OR_WORD.finditer(text) if name in text else ():
        if not word["uri"] and name in word[0] and 0 < word[0].count("/") <= _MAX_PIECES:
            parts, offset = tuple(word[0].split("/")), word.start()
            for index, part in enumerate(parts):
                if part.removesuffix("}") == name:
                    yield parts[:index], parts[index + 1 :], offset
                offset += len(part) + 1


def _replaced(text: str, offsets: set[int], old: str, new: str) -> str:
    starts = sorted(offsets)
    kept = zip([0, *(start + len(old) for start in starts)], [*starts, len(text)], strict=True)
    return new.join(text[start:end] for start, end in kept)


def _arguments(call: ast.Call) -> list[ast.expr]:
    """Lists what a call joins, which for `"/".join([...])` is the list's items."""
    first = call.args[0] if call.args else None
    return first.elts if isinstance(first, ast.List | ast.Tuple) else call.args


def _outermost(tree: ast.AST, replacements: Mapping[int, ast.expr]) -> Iterator[ast.expr]:
    """Yields the expressions to write anew. Python 3.11 gives no reliable position inside an f-string."""
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.JoinedStr):
            if any(id(inner) in replacements for inner in ast.walk(node)):
                yield node
        elif isinstance(node, ast.expr) and id(node) in replacements:
            yield node
        else:
            waiting += ast.iter_child_nodes(node)


def _splice(lines: list[bytes], node: ast.expr, source: str) -> None:
    """Writes `source` over an expression, in as many lines as the expression had."""
    first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
    head, tail = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
    padding = b"\n" * (last - first)
    lines[first : last + 1] = (head + b"(" + source.encode() + padding + b")" + tail).splitlines(
        keepends=True
    )
