"""Makes the inputs of a tensor model's proof. They vary in value, whatever examples the model was exported on."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from triton_operator.inspection.samples import Array

Shape = tuple[int, ...]
Draw = Callable[[np.random.Generator, Shape], Array]

# Where signs, zeros, ties and halves show what a random value never does, as atan2(0, -1) does.
_SPECIAL = (0.0, 0.0, 1.0, -1.0, 0.5, -0.5, 2.5, -2.0)
_FLOATS: dict[str, Draw] = {
    "distinct values": lambda random, shape: random.standard_normal(shape) * 2,
    "small positive values": lambda random, shape: random.uniform(0.01, 1, shape),
    "negative values": lambda random, shape: -random.uniform(0.01, 5, shape),
    "large values": lambda random, shape: random.standard_normal(shape) * 10 ** random.uniform(1, 3, shape),
    "tiny values": lambda random, shape: random.standard_normal(shape) * 10 ** random.uniform(-6, -2),
    "zeros": lambda random, shape: np.zeros(shape),
    "round values": lambda random, shape: random.choice(_SPECIAL, shape),
}
_EXACT = ("zeros", "round values")
_INTEGERS: dict[str, Draw] = {
    "zeros": lambda random, shape: np.zeros(shape),
    "ones with gaps": lambda random, shape: _with_first_set(random.integers(0, 2, shape)),
    "a permutation": lambda random, shape: np.argsort(random.random(shape or 1), -1).reshape(shape),
    "small integers": lambda random, shape: random.integers(1, 10, shape),
    "negative integers": lambda random, shape: random.integers(-3, 4, shape) - (random.random(shape) < 0.5),
    "larger integers": lambda random, shape: random.integers(0, 128, shape),
}
_HUGE_INTEGERS: Draw = lambda random, shape: random.integers(2**24, 2**30, shape)  # noqa: E731
# A small input is drawn again and again, until the proof has seen about this many of its values.
_ENOUGH_VALUES, _MOST_DRAWS = 256, 48
_MOST_VARIED_ALONE = 8


@dataclass(frozen=True)
class Probe:
    """One request of a proof."""

    inputs: list[Array]
    kind: str
    is_exact: bool = False
    """The floats are round values, at which a model may rightly jump, as floor() does at 1."""

    def __str__(self) -> str:
        return f"{self.kind} of shape {', '.join(str(list(each.shape)) for each in self.inputs)}"


def varied(accepted: Sequence[Array], *, huge_integers: bool) -> Iterator[Probe]:
    """Varies a request that the model accepts: all floats at once, each input alone, and all integers at once.

    Without `huge_integers`, no integer is large enough to exhaust the memory if the model takes it for a size.
    """
    random = np.random.default_rng(0)
    floats = [index for index, array in enumerate(accepted) if array.dtype.kind == "f"]
    integers = [index for index, array in enumerate(accepted) if array.dtype.kind in "iub"]
    kinds = _INTEGERS | ({"huge integers": _HUGE_INTEGERS} if huge_integers else {})
    for indexes, draws in ((floats, _FLOATS), (integers, kinds)):
        alone = [[index] for index in indexes[:_MOST_VARIED_ALONE]] if len(indexes) > 1 else []
        for chosen in filter(None, [indexes, *alone]):
            size = max(1, *(accepted[index].size for index in chosen))
            for kind, draw in draws.items():
                count = 1 if kind == "zeros" else min(math.ceil(_ENOUGH_VALUES / size), _MOST_DRAWS)
                for _ in range(count):
                    inputs = [
                        np.asarray(draw(random, array.shape)).astype(array.dtype)
                        if index in chosen
                        else array
                        for index, array in enumerate(accepted)
                    ]
                    yield Probe(inputs, kind, is_exact=draws is _FLOATS and kind in _EXACT)


def nudged(inputs: Sequence[Array], seed: int) -> list[Array]:
    """Moves each float by a little more than rounding would. How far the answer then moves is no conversion's fault.

    A tiny value moves as far as rounding moves a value of 1, since that much of it is lost in a sum such as 1 + x.
    """
    random = np.random.default_rng(seed)

    def nudge(array: Array) -> Array:
        step = random.choice((-1, 1), array.shape) * random.uniform(0.5, 1, array.shape)
        relative = 2e-3 if array.dtype == np.float16 else 1e-5
        size = np.maximum(relative * np.abs(array), np.finfo(array.dtype).eps)
        return np.asarray(array + step * size * np.sign(array), array.dtype)

    return [nudge(array) if array.dtype.kind == "f" else array for array in inputs]


def off_zero(inputs: Sequence[Array], seed: int, power: int) -> list[Array]:
    """Moves each input of float zeros up or down by this power of its type's rounding error."""
    random = np.random.default_rng(seed)
    return [
        np.asarray(random.choice((-1, 1), array.shape) * np.finfo(array.dtype).eps ** power, array.dtype)
        if array.dtype.kind == "f" and not array.any()
        else array
        for array in inputs
    ]


def _with_first_set(mask: Array) -> Array:
    """Attention is undefined for a row whose mask has no token at all."""
    if mask.ndim > 1:
        mask[..., :1] = 1
    return mask
