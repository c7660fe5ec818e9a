"""What a trial is asked to evaluate, as plain values that can travel to a mirror."""

from collections.abc import Callable
from dataclasses import dataclass

from triton_operator.api.evaluation import Evaluation
from triton_operator.errors import Reason, StallingError
from triton_operator.repository.digest import FileEntry

ShowProgress = Callable[[str], None]
"""Takes a sentence that says how far an evaluation has got."""


@dataclass(frozen=True)
class EvaluatedModel:
    """What an evaluation must know about the change, or about the served version, that Triton does not tell."""

    content: str
    """A digest of everything that decides its answers."""
    labels: tuple[str, ...] | None = None
    """Its labels, in the order of its scores, if its files state them."""
    mixes_rows: bool = False


@dataclass(frozen=True)
class EvaluationTask:
    """Asks for the metrics of one model's spec.evaluation."""

    model: str
    """The model that is changing, or an ensemble that uses it."""
    settings: Evaluation
    data: FileEntry
    change: EvaluatedModel
    served: EvaluatedModel | None


def unusable(problem: str) -> StallingError:
    """Returns the error for data, or for a model, on which the metrics cannot be computed."""
    return StallingError(Reason.EVALUATION_FAILED, problem)
