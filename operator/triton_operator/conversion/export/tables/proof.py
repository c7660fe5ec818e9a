"""Compares the served form of a tabular model with the model's library, on the rows that rows.py makes."""

from typing import Any

import numpy as np

from triton_operator.conversion.export.tables.program import OWN_CODE, UNSEEN_COMPLAINT, Program
from triton_operator.conversion.export.tables.reference import LibraryAnswers, ask_library, request_of
from triton_operator.conversion.export.tables.rows import ProofRows
from triton_operator.conversion.recipe import cannot_convert
from triton_operator.conversion.runtime.tables.table_model import TableModel
from triton_operator.errors import StallingError, shortened
from triton_operator.inspection.exchanges import Exchange, Exchanges, Packed
from triton_operator.inspection.failures import cause

TOLERANCE = 1e-5
_REJECTIONS_ASKED = 40
_TRIAL_ROWS = 16


class Proof:
    """Runs the comparison when it is made, and raises a refusal if the two disagree."""

    def __init__(
        self, model: Any, program: Program, rows: ProofRows, served: TableModel, classifies: bool
    ) -> None:
        self._model, self._program, self._served, self._classifies = model, program, served, classifies
        self._rows = rows
        self.difference, self._count = 0.0, 0
        self._trial = self._answered(rows.ordinary)[:, :_TRIAL_ROWS]
        if not self._trial.size:
            raise cannot_convert(
                f"The model takes none of the rows that were made up to prove it. Instead, {OWN_CODE}."
            )
        self._scale = max(1.0, float(np.median(np.abs(self._ask(self._trial).values))))
        self._compare(np.hstack([rows.ordinary, rows.at_thresholds]), counts=True)
        self._compare(rows.odd, counts=False)
        for row in self._answered(
            rows.infinite
        ).T:  # a library may reject infinity in one call and not in another
            if self._ask_one(row):
                self._compare(row[:, None], counts=False)

    def describe(self) -> str:
        rows = self._rows
        thresholds = (
            f" at {rows.tried} of its {rows.thresholds} thresholds, and rows" if rows.thresholds else ""
        )
        return (
            f"It answers as its library does on {self._count} rows, "
            f"among them rows{thresholds} with gaps, unseen categories and large numbers."
        )

    def exchanges(self) -> Exchanges:
        """Gives requests with the library's answers, which the trial requires of Triton."""
        odd = self._answered(self._rows.odd)
        with_gaps = odd[:, np.isnan(odd).any(axis=0)][:, :_TRIAL_ROWS]
        # Single rows, so that no max_batch_size is too small for them.
        rows = np.hstack([self._trial, with_gaps])
        expected = self._ask(rows)
        name, kind = ("scores", np.float32) if self._classifies else ("value", np.float64)
        requests = []
        for index, values in enumerate(expected.values):
            inputs = request_of(self._program, rows[:, index : index + 1])
            answer = _packed(name, values[None].astype(kind))
            requests.append(
                Exchange(tuple(_packed(*each) for each in inputs.items()), (answer,), 10 * TOLERANCE)
            )
        return Exchanges(tuple(each for each in requests if each.outputs[0].is_finite))

    def _ask(self, rows: Any) -> LibraryAnswers:
        return ask_library(self._model, self._program, rows, self._classifies)

    def _ask_one(self, row: Any) -> LibraryAnswers | None:
        """Gives the library's answer to one row, or None if the library rejects the row or answers NaN."""
        try:
            answers = self._ask(row[:, None])
        except Exception as error:
            cause(error)  # which raises if the process ran out of memory
            return None
        return None if np.isnan(answers.values).any() else answers

    def _serve(self, rows: Any) -> tuple[dict[str, Any], dict[int, Any]]:
        return self._served.run(self._served.encode([request_of(self._program, rows)]))

    def _answered(self, rows: Any) -> Any:
        return np.delete(rows, list(self._serve(rows)[1]), axis=1) if rows.size else rows

    def _compare(self, rows: Any, *, counts: bool) -> None:
        """Compares the answers to some rows. With `counts`, their differences count towards the largest."""
        if not rows.size:
            return
        self._count += rows.shape[1]
        outputs, rejected = self._serve(rows)
        # XGBoost 3.2 rejects some unseen categories, and takes others for the next category in the alphabet.
        faults = {fault: row for row, fault in rejected.items() if fault[1] != UNSEEN_COMPLAINT}
        for fault, row in list(faults.items())[:_REJECTIONS_ASKED]:
            if self._ask_one(rows[:, row]):
                raise self._wrong(rows[:, row], f"it finds that a value {fault[1]}, and the original answers")
        if len(rejected) == rows.shape[1]:
            return
        rows = np.delete(rows, list(rejected), axis=1)
        outputs = {name: np.delete(each, list(rejected), axis=0) for name, each in outputs.items()}
        expected, got = self._ask(rows), outputs["scores" if self._classifies else "value"]
        wanted = expected.values.astype(got.dtype)
        if wanted.shape != got.shape:
            raise self._wrong(
                rows[:, 0], f"it gives {got.shape[1]} values, and the original {wanted.shape[1]}"
            )
        differences = np.where(got == wanted, 0, np.abs(got - wanted))
        relative = differences / np.maximum(self._scale, np.nan_to_num(np.abs(wanted)))
        if not counts:  # an odd number can overflow in the library, which then has no answer to compare with
            relative[np.isnan(wanted).any(axis=1)] = 0
        for row in np.flatnonzero(~(relative <= TOLERANCE).all(axis=1))[:1]:
            raise self._wrong(rows[:, row], f"it answers {got[row][:8]}, and the original {wanted[row][:8]}")
        if counts:
            self.difference = max(self.difference, float(differences.max()))
        if self._classifies:
            self._compare_labels(rows, outputs["label"][:, 0], expected)

    def _compare_labels(self, rows: Any, labels: Any, expected: LibraryAnswers) -> None:
        second, first = np.sort(expected.values, axis=1)[:, -2:].T if expected.values.shape[1] > 1 else (0, 1)
        is_clear = first - second > 2 * TOLERANCE * np.maximum(1, np.abs(first))
        ours = np.array([each.decode() for each in labels])
        for row in np.flatnonzero((ours != expected.labels) & is_clear)[:1]:
            raise self._wrong(
                rows[:, row], f"its label is {ours[row]}, and the original's {expected.labels[row]}"
            )

    def _wrong(self, row: Any, problem: str) -> StallingError:
        request = request_of(self._program, row[:, None])
        shown = ", ".join(f"{name}={each.squeeze().tolist()!r}" for name, each in request.items())
        return cannot_convert(
            f"The converted model is wrong: {problem}, for the row {shortened(shown, 600)}. Instead, {OWN_CODE}."
        )


def _packed(name: str, array: Any) -> Packed:
    if array.dtype == object:
        return Packed.of(name, "BYTES", array.shape, [each.decode() for each in array.ravel()])
    return Packed(
        name, "BOOL" if array.dtype == bool else f"FP{8 * array.itemsize}", array.shape, array.tobytes()
    )
