"""Makes a converted graph reject NaN in each input for which it would answer otherwise than torch.

In torch, a NaN spreads through a maximum or a pooling. ONNX Runtime may skip it, and give an answer that looks sound.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx_ir as ir

from triton_operator.conversion.export.checks import reject_nan
from triton_operator.conversion.export.proof import open_converted
from triton_operator.conversion.export.tensor_proof import compare_on
from triton_operator.conversion.export.varied_inputs import Probe
from triton_operator.errors import StallingError
from triton_operator.inspection.failures import Rejected
from triton_operator.inspection.samples import Array
from triton_operator.inspection.subject import Run, attempt

_SINGLE_PLACES = 6


def inputs_with_wrong_nan(original: Run, path: Path, accepted: Sequence[Array], threads: int) -> list[int]:
    """Lists the inputs in which a NaN gets another answer from the graph than from the original, and no error."""
    converted = open_converted(path, threads)

    def is_wrong(index: int, places: Array) -> bool:
        inputs = [each.copy() for each in accepted]
        inputs[index].flat[places] = np.nan
        try:
            with suppress(Rejected):
                attempt(converted, inputs)
                compare_on(original, converted, [Probe(inputs, "NaN", is_exact=True)])
        except StallingError:
            return True
        return False

    return [
        index
        for index, array in enumerate(accepted)
        if array.dtype.kind == "f" and array.size
        if any(is_wrong(index, places) for places in _places(array.size))
    ]


def reject_wrong_nan(original: Run, path: Path, accepted: Sequence[Array], threads: int) -> None:
    """Adds a check to the file for each input that `inputs_with_wrong_nan` lists."""
    if indexes := inputs_with_wrong_nan(original, path, accepted, threads):
        model = ir.load(path)
        reject_nan(model.graph, indexes)
        ir.save(model, path)


def _places(size: int) -> list[Array]:
    """Gives sets of places for NaN in a tensor: single ones from the first to the last, half of them, and all."""
    singles = np.unique(np.linspace(0, size - 1, _SINGLE_PLACES).astype(int))
    return [*singles[:, None], np.random.default_rng(0).permutation(size)[: size // 2], np.arange(size)]
