"""How far an answer may differ where numbers are multiplied with 10 bits of precision: on a GPU, or in FP16.

Such errors follow the size of the whole output, and not that of each value.
"""

from collections.abc import Iterable, Sequence

COARSE = 2e-2
"""The allowed difference, as a fraction of the output's largest value."""
HUGE = 1e4
"""Values from this size on, such as those that mask logits, must not hide differences in the others."""
# A small output, such as a lone logit, carries the error of the larger values that it was computed from.
_SMALL_OUTPUT_FRACTION, _SMALL_OUTPUT_LIMIT = 0.1, 0.01
# How far the logit behind a probability may move. That is COARSE of the largest logit of an ImageNet classifier.
_LOGIT_SHIFT = 0.25
PROBABILITY = _LOGIT_SHIFT / 4
"""The most that a probability may differ by, which is at one half."""


def largest_of(values: Iterable[float]) -> float:
    """Returns the largest magnitude below 10,000."""
    return max((abs(value) for value in values if abs(value) < HUGE), default=0)


def coarse_allowances(expected: Sequence[float]) -> list[float]:
    """Returns how far each value of an output may differ. An output within 0 to 1 counts as probabilities."""
    largest = largest_of(expected)
    least = max(COARSE * largest, min(_SMALL_OUTPUT_FRACTION * largest, _SMALL_OUTPUT_LIMIT))
    if all(0 <= value <= 1 for value in expected):
        return [max(least, _LOGIT_SHIFT * value * (1 - value)) for value in expected]
    return [max(least, COARSE * abs(value)) for value in expected]
