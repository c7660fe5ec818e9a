"""Turns texts into rows of tokens, and tokenises little more of a long text than the network will see."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .words import Words, splits_at_spaces

MAX_TEXT_BYTES = 2 << 20
MAX_WINDOWED_BYTES = 256 << 10
"""The limit for a text that is read whole, in overlapping windows."""
MAX_COUNTED_TOKENS = 1 << 17
"""The limit for the shorter text of a pair, which may have to be counted whole."""
MAX_ROW_TOKENS = 8192
"""The default limit for one sequence, since the memory of attention grows with the square of its length."""

_CHARACTERS_PER_TOKEN = 6
# A text with at most this many characters for each token of the limit rarely has to be cut.
_CHARACTERS_THAT_FIT = 4
# Cutting a text changes only the tokens near the cut. This many words, or tokens of BPE, count as far from it.
_FAR_WORDS, _FAR_MERGES = 32, 1024

Array = Any


@dataclass(slots=True)
class Text:
    """One row of a request."""

    request: int
    """The request's index among those that are answered together."""
    row: int
    text: bytes
    pair: bytes | None = None
    prompt_name: bytes = b""


@dataclass(frozen=True)
class Prompt:
    """What is put before a text."""

    text: str
    limit: int
    """The most tokens of the prompt and the text together."""
    unpooled: int = 0
    """How many leading tokens are left out of the embedding, for a model that does not pool its prompts."""


@dataclass(slots=True)
class TokenRow:
    """One sequence for the network: a text, a pair of texts, or a window of a long text."""

    ids: list[int]
    types: list[int]
    unpooled: int = 0
    spans: Array | None = None
    """For a window, each token's first and last character in the text, or -1 for a special token."""


class Tokeniser:
    """Gives the tokens that transformers gives when it truncates, the longer text of a pair first.

    The tokenizers library would tokenise both texts whole, and then pair every leftover piece of one with every
    leftover piece of the other, which takes gigabytes for two long texts.
    """

    def __init__(self, backend: Any, settings: dict[str, Any]) -> None:
        self._backend, self._settings = backend, settings
        self._limit, self._side = settings["limit"], settings["side"]
        self._most = settings.get("max_tokens", MAX_ROW_TOKENS)
        self._prompts = {name.encode(): Prompt(**each) for name, each in settings["prompts"].items()}
        self._windows = settings["overlap"] is not None
        self._merges = type(backend.model).__name__ == "BPE"
        backend.encode_special_tokens = settings["split_special_tokens"]
        self._words = Words(backend) if not self._windows and splits_at_spaces(backend) else None
        if self._windows:
            backend.enable_truncation(self._limit, stride=settings["overlap"], direction=self._side)

    def costs(self, sizes: Sequence[int]) -> list[int]:
        """Estimates, in tokens, the work for texts of these numbers of bytes."""
        costs = [size // 4 + 1 for size in sizes]
        if self._windows or max(costs) <= self._limit:
            return costs
        return [min(tokens, self._limit + tokens // 64) for tokens in costs]

    def tokenise(self, texts: Sequence[Text]) -> list[list[TokenRow] | ValueError]:
        """Gives one row for each text or pair, or several if the task reads a long text in windows, or its error."""
        results: dict[int, list[TokenRow] | ValueError] = {}
        read: dict[int, tuple[str, str | None, Prompt]] = {}
        for index, each in enumerate(texts):
            try:
                read[index] = self._read(each)
            except ValueError as error:
                results[index] = error
        # A text that turns out too long is tokenised again, and remembered words make the first try cheap.
        fit = _CHARACTERS_PER_TOKEN if self._words else _CHARACTERS_THAT_FIT
        short = {
            index: text if pair is None else (text, pair)
            for index, (text, pair, prompt) in read.items()
            if not self._windows and len(text) + len(pair or "") <= fit * prompt.limit
        }
        whole = dict(zip(short, self._uncut(list(short.values())), strict=True))
        for index, (text, pair, prompt) in read.items():
            try:
                results[index] = self._rows(text, pair, prompt, whole.get(index), texts[index].row)
            except ValueError as error:
                results[index] = error
        return [results[index] for index in range(len(texts))]

    def _uncut(self, texts: list[Any]) -> list[tuple[list[int], list[int]]]:
        """Gives the ids and the type ids of each text or pair, with the special tokens."""
        if self._words and all(isinstance(each, str) for each in texts):
            return self._words.tokenise(texts)
        return [(each.ids, each.type_ids) for each in self._backend.encode_batch_fast(texts)]

    def _read(self, text: Text) -> tuple[str, str | None, Prompt]:
        """Gives a text with its prompt before it, its pair, and that prompt."""
        if not (prompt := self._prompts.get(text.prompt_name)):
            known = ", ".join(sorted(filter(None, self._settings["prompts"])))
            name = text.prompt_name[:100].decode(errors="replace")
            raise ValueError(f"prompt_name {text.row} is {name!r}, and the model's prompts are: {known}")
        first, pair = prompt.text + self._decoded(text.text, "text", text.row), None
        if text.pair or (text.pair is not None and self._settings["keeps_empty_pair"]):
            pair = self._decoded(text.pair, "text_pair", text.row)
        return first, pair, prompt

    def _decoded(self, raw: bytes, tensor: str, row: int) -> str:
        most = MAX_WINDOWED_BYTES if self._windows else MAX_TEXT_BYTES
        if len(raw) > most:
            raise ValueError(f"{tensor} {row} has {len(raw)} bytes, and the most is {most}")
        try:
            return raw.decode()
        except UnicodeDecodeError as error:
            raise ValueError(f"{tensor} {row} is not UTF-8: {error.reason} at byte {error.start}") from None

    def _rows(self, text: str, pair: str | None, prompt: Prompt, whole: Any, number: int) -> list[TokenRow]:
        """Gives the rows of the text with this number. `whole` has its uncut tokens, if those are known."""
        if self._windows:
            first = self._encode(text, special=True)
            rows = [_window(each) for each in (first, *first.overflowing)]
        else:
            if whole is None or len(whole[0]) > prompt.limit:
                cut = self._truncated(text, pair, prompt.limit, f"text {number}")
                whole = cut.ids, cut.type_ids
            rows = [TokenRow(whole[0], whole[1], prompt.unpooled)]
        for row in rows:
            if len(row.ids) > self._most:
                raise ValueError(
                    f"text {number} has over {self._most} tokens, which is the model's MAX_TOKENS"
                )
            if not row.ids:
                raise ValueError(f"text {number} has no tokens, and this model needs at least one")
            if (highest := max(row.ids)) >= self._settings["vocabulary"]:
                token = self._backend.id_to_token(highest)
                raise ValueError(f"text {number} has the token {token!r}, for which the model has no weights")
        return rows

    def _truncated(self, text: str, pair: str | None, limit: int, name: str) -> Any:
        limit = min(limit, self._most + 1)  # one token more shows that the text is too long
        room = max(limit - self._backend.num_special_tokens_to_add(pair is not None), 1)
        first = self._at_least(text, room)
        if pair is None:
            return self._backend.post_process(self._cut(first, room))
        second, half = self._at_least(pair, room), room // 2
        if min(len(first), len(second)) <= half:
            kept = min(len(first), room - len(second)) if len(second) <= half else len(first)
        else:  # the longer text gets the odd token
            kept = half + (room % 2 and self._is_longer(text, pair, room, name))
        return self._backend.post_process(self._cut(first, kept), self._cut(second, room - kept))

    def _is_longer(self, text: str, pair: str, count: int, name: str) -> bool:
        """Says whether a text has more tokens than its pair. The work follows the shorter of the two."""
        while True:
            first, second = (min(len(self._at_least(each, count)), count) for each in (text, pair))
            if min(first, second) < count:
                return first > second
            if count > MAX_COUNTED_TOKENS:
                raise ValueError(f"{name} and its text_pair both have over {MAX_COUNTED_TOKENS} tokens")
            count = min(count * 4, MAX_COUNTED_TOKENS + 1)

    def _at_least(self, text: str, count: int) -> Any:
        """Tokenises enough of a text for the `count` tokens that truncation keeps, or else all of it."""
        size = _CHARACTERS_PER_TOKEN * count + 512
        while size < len(text):
            part = text[:size] if self._side == "right" else text[-size:]
            encoding = self._encode(part)
            if len(encoding) > count and self._is_far_from_cut(encoding, part, count):
                return encoding
            size *= 2
        return self._encode(text)

    def _is_far_from_cut(self, encoding: Any, part: str, count: int) -> bool:
        words = encoding.word_ids
        if self._side == "right":
            far_in_merges = self._merges and len(words) - count >= _FAR_MERGES
            return bool(words[-1] - words[count - 1] >= _FAR_WORDS or far_in_merges)
        # Digits may be grouped from the start of their run, so a space must lie between the cut and the kept tokens.
        return bool(words[-count] - words[0] >= _FAR_WORDS and " " in part[: encoding.offsets[-count][0]])

    def _cut(self, encoding: Any, count: int) -> Any:
        if len(encoding) > count:
            # An encoding keeps what the last truncation took off, so the second call leaves only one such token.
            encoding.truncate(count + 1, direction=self._side)
            encoding.truncate(count, direction=self._side)
        return encoding

    def _encode(self, text: str, *, special: bool = False) -> Any:
        # Unlike encode, encode_batch lets other threads run meanwhile.
        return self._backend.encode_batch([text], add_special_tokens=special)[0]


def _window(encoding: Any) -> TokenRow:
    spans = np.array(encoding.offsets, np.int64).reshape(-1, 2)
    spans[np.array(encoding.special_tokens_mask, bool)] = -1
    return TokenRow(encoding.ids, encoding.type_ids, spans=spans)
