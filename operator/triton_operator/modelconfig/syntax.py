"""Splits a config.pbtxt into its fields, and notes where each stands in the text.

Triton reads configs with protobuf's C++ parser, whose grammar this follows. The Python parser keeps no positions, and
accepts text that Triton refuses, such as 1_000, +1, "\\d" and a no-break space.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from triton_operator.errors import StallingError
from triton_operator.modelconfig.problems import excerpt, invalid

_MAX_DEPTH = 20  # ModelConfig itself nests 7 deep
_CLOSERS = {"{": "}", "<": ">"}
_TOKEN = re.compile(
    r"""(?P<space>[ \t\n\v\f]+|\#[^\n\0]*)
    |(?P<word>[A-Za-z_]\w*)
    |(?P<number>\.?\d(?:[eE][+-]|[\w.])*+)
    |(?P<string>"(?:[^"\\\n\0]|\\.)*+"|'(?:[^'\\\n\0]|\\.)*+')
    |(?P<placeholder>\$\{[^}\n]{0,200}\})
    |(?P<symbol>[][{}<>:,;-])
    |(?P<stray>.)""",
    re.VERBOSE | re.ASCII,
)
_PLACEHOLDER = re.compile(r"\$\{[\w.:-]{1,200}\}")


class Token(NamedTuple):
    """A piece of a config's text, with its offset and its line."""

    kind: str
    text: str
    start: int
    line: int


@dataclass(frozen=True)
class Value:
    """One value of a field as it is written: the tokens of a scalar, or the fields inside a block."""

    line: int
    tokens: tuple[Token, ...] = ()
    entries: "tuple[WrittenField, ...] | None" = None


@dataclass(frozen=True)
class WrittenField:
    """One occurrence of a field in the text. `start` and `end` are offsets in that text."""

    name: str
    values: tuple[Value, ...]
    line: int
    start: int
    end: int
    has_colon: bool
    is_list: bool


def placeholders(texts: Iterable[str]) -> list[str]:
    return sorted({found for text in texts for found in _PLACEHOLDER.findall(text)})


def normalized(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


@lru_cache(maxsize=8)  # a pass parses and edits the same text several times
def read_fields(text: str, origin: str, *, allow_placeholders: bool) -> tuple[WrittenField, ...]:
    """Returns the top-level fields of a normalized text. `origin` names the file in error messages."""
    return _Reader(_tokens(text, origin, allow_placeholders), origin).entries(None, 0)


def _tokens(text: str, origin: str, allow_placeholders: bool) -> Iterator[Token]:
    line, field = 1, ""
    for match in _TOKEN.finditer(text):
        token = Token(match.lastgroup or "", match[0], match.start(), line)
        if token.kind == "space":
            line += token.text.count("\n")
        # A parameter may have a placeholder, since the backend may have a default for it.
        elif fault := _fault(token, allow_placeholders or field == "string_value"):
            raise invalid(f"{origin}:{line}: {fault}")
        else:
            field = field if token.kind == "string" or token.text == ":" else token.text
            yield token
    yield Token("end", "", len(text), text.rstrip().count("\n") + 1)


def _fault(token: Token, allow_placeholders: bool) -> str | None:
    if "\ufffd" in token.text or "\0" in token.text:
        return "this is not UTF-8 text; save the file as UTF-8"
    if token.kind == "placeholder":
        return f"the placeholder {token.text} is not filled in; replace it with a value"
    if token.kind == "string" and not allow_placeholders and (found := _PLACEHOLDER.search(token.text)):
        return f"the placeholder {found[0]} is not filled in; replace it, or write \\044 for a literal $"
    if token.kind != "stray":
        return None
    if token.text in "\"'":
        return "this quote is not closed on its line"
    advice = {"/": "comments start with #", "=": "write a field as name: value"}.get(token.text)
    return f"unexpected character {token.text!a}; {advice or 'remove it, or retype it in plain ASCII'}"


class _Reader:
    """A recursive-descent parser of protobuf's text format, which needs no schema."""

    def __init__(self, tokens: Iterator[Token], origin: str) -> None:
        self._tokens = tokens
        self._origin = origin
        self._next = next(tokens)
        self._end = 0

    def entries(self, opener: Token | None, depth: int) -> tuple[WrittenField, ...]:
        closer = _CLOSERS[opener.text] if opener else ""
        entries = []
        while self._next.text != closer:
            if self._next.kind != "word":
                closing = f", or {closer!r} to close line {opener.line}" if opener else ""
                raise self._expected(f"a field name{closing}")
            entries.append(self._entry(depth))
        return tuple(entries)

    def _entry(self, depth: int) -> WrittenField:
        name = self._take()
        has_colon = self._skip(":")
        is_list = self._skip("[")
        values = [] if is_list else [self._value(name, depth)]
        while is_list and not self._skip("]"):
            if values and not self._skip(","):
                raise self._expected(f"',' or ']' in the list of {name.text[:60]}")
            values.append(self._value(name, depth))
        if not self._skip(";"):
            self._skip(",")
        return WrittenField(name.text, tuple(values), name.line, name.start, self._end, has_colon, is_list)

    def _value(self, name: Token, depth: int) -> Value:
        line = self._next.line
        if self._next.text in _CLOSERS:
            if depth == _MAX_DEPTH:
                raise invalid(f"{self._origin}:{line}: blocks nest too deeply; is a '}}' missing above?")
            entries = self.entries(self._take(), depth + 1)
            self._take()
            return Value(line, entries=entries)
        tokens = []
        while self._next.kind == "string":
            tokens.append(self._take())
        if not tokens:
            if self._next.text == "-":
                tokens.append(self._take())
            if self._next.kind not in ("word", "number"):
                raise self._expected(f"a value for {name.text[:60]}")
            tokens.append(self._take())
        return Value(line, tuple(tokens))

    def _take(self) -> Token:
        token, self._next = self._next, next(self._tokens)
        self._end = token.start + len(token.text)
        return token

    def _skip(self, symbol: str) -> bool:
        return self._next.text == symbol and bool(self._take())

    def _expected(self, what: str) -> StallingError:
        found = excerpt(self._next.text) if self._next.text else "the end of the file"
        return invalid(f"{self._origin}:{self._next.line}: expected {what}, but found {found}")
