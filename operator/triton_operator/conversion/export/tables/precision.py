"""Finds out from the thresholds of trees whether the StandardScaler before them was fitted on FP32 columns.

The scaler keeps no trace of that, and it decides answers. XGBoost's thresholds are scaled values of the training data,
so a common value such as an age of 30 lies exactly on one. Scaled in the other precision, it may take the other branch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from triton_operator.conversion.export.tables.program import Features, Program

Numbers = NDArray[np.floating]
_NEGLIGIBLE_CHANCE = 1e-5
_FEWEST_NARROW = 3


@dataclass(frozen=True)
class Splits:
    """The distinct thresholds of one scaled feature, in order, with the mean and the scale that it was scaled by."""

    thresholds: Numbers
    mean: float
    scale: float


def note_scaled_in_fp32(
    program: Program,
    x: Features,
    feature: Any,
    threshold: Numbers,
    shows_fp32: Callable[[list[Splits]], bool],
) -> None:
    """Records the columns of each scaler as FP32, if the splits show that. `feature` is each split's index in `x`."""
    slots = np.array([each.slot for each in x])[feature]
    for scaling in program.scalings:
        features = [
            Splits(np.unique(threshold[(slots == each.slot) & np.isfinite(threshold)]), mean, scale)
            for each, mean, scale in zip(scaling.scaled, scaling.means, scaling.scales, strict=True)
        ]
        with np.errstate(all="ignore"):
            if shows_fp32(features):
                program.note_fp32(scaling.read)


def values_show_fp32(features: list[Splits]) -> bool:
    """Judges thresholds that are training values in FP32, as XGBoost's are.

    A scaler that computes in FP32 cannot give every FP32 number. So it was fitted in FP32 if it can give every
    threshold, and that is no chance.
    """
    chance = 1.0
    for each in features:
        wanted = each.thresholds.astype(np.float32)
        centred = wanted.astype(np.float64) * each.scale
        unscaled = centred + each.mean
        step = np.spacing(np.maximum(np.abs(centred), np.abs(unscaled)).astype(np.float32))
        # For each threshold, the values that it may come from. The first is the nearest whole number.
        nearby = unscaled + step * np.arange(-12, 13)[:, None] / 4
        origins = np.vstack([unscaled.round(), nearby]).astype(np.float32)
        in_fp32 = (origins - np.float32(each.mean)) / np.float32(each.scale) == wanted
        in_fp64 = np.float32((origins.astype(np.float64) - each.mean) / each.scale) == wanted
        reached = in_fp32.any(axis=0)
        if not reached[1:-1].all():  # a split between gaps and all values lies outside the training values
            return False
        chances = np.where(in_fp64.any(axis=0), 1, np.spacing(np.abs(wanted)) * each.scale / step)
        chances = np.where(in_fp32[0] & ~in_fp64[0], np.minimum(chances, 4 * step), chances)
        chance *= float(np.minimum(chances[reached], 1).astype(np.float64).prod())
    return chance < _NEGLIGIBLE_CHANCE


def digits_show_fp32(features: list[Splits]) -> bool:
    """Judges thresholds in FP64 that are training values or their midpoints, as those of histogram boosting are.

    After a scaler that computes in FP64, such a threshold is an FP32 number only if it is as round as 0.5.
    """
    thresholds = np.concatenate([each.thresholds for each in features])
    narrow = (thresholds.astype(np.float32) == thresholds) & (thresholds.astype(np.float16) != thresholds)
    return bool(narrow.sum() >= _FEWEST_NARROW)
