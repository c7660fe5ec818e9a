"""The requests that a version must answer in its trial, apart from its tests."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from triton_operator.api.spec import Check, Format, Spec
from triton_operator.errors import Reason, StallingError
from triton_operator.inspection.exchanges import Exchange, Packed
from triton_operator.inspection.findings import VARIABLE
from triton_operator.modelconfig import lenient_parse
from triton_operator.repository.record import Revision
from triton_operator.serving.errors import Refused
from triton_operator.serving.inference import infer, not_finite
from triton_operator.serving.replica import Replica

# TorchScript's executor compiles a graph only after it has run twice.
_REPEATS = 2
_MAX_MADE_UP_VALUES = 4_000_000


@dataclass(frozen=True)
class Loaded:
    """A version that a replica has loaded under a trial's name."""

    replica: Replica
    name: str
    version: int

    def ask(self, exchange: Exchange) -> dict[str, Packed]:
        return infer(self.replica, self.name, self.version, exchange.inputs)

    def answers(self, exchange: Exchange) -> bool:
        try:
            self.ask(exchange)
        except Refused:
            return False
        return True

    def failed(self, exchange: Exchange, problem: str) -> StallingError:
        return StallingError(
            Reason.TRIAL_FAILED,
            f"On Triton at {self.replica.url}, the request {exchange.describe()} {problem.rstrip('.')}.",
        )


def replay(loaded: Loaded, requests: Sequence[Exchange], spec: Spec) -> None:
    """Requires the answers that the operator's own run gave, within a tolerance for other hardware."""
    for exchange in (*requests, *list(requests[:1]) * _REPEATS):
        try:
            answer = loaded.ask(exchange)
        except Refused as error:
            raise loaded.failed(exchange, f"fails, although it ran in the operator: {error}") from None
        if difference := exchange.difference(answer):
            raise loaded.failed(
                exchange,
                f"gets another answer than in the operator: {difference}. Compare the versions of the "
                "model's library in the two, or add Trial to spec.skipChecks if the difference is harmless",
            )
        _require_finite(loaded, exchange, answer, spec)


def ask_unseen(loaded: Loaded, spec: Spec, target: Revision, old: Revision | None) -> tuple[bool, str | None]:
    """Asks a model that the operator could not run. Says whether it answered made-up values, and gives a note.

    A model may rightly reject made-up values, so that counts against it only if its predecessor took them.
    """
    config = lenient_parse(target.config)
    if config.model_transaction_policy.decoupled or Check.RUN in spec.skip_checks:
        return False, None
    inputs, outputs = loaded.replica.tensors(loaded.name, loaded.version)
    examples = {each.name: each for each in spec.example_inputs if each.data is not None}
    made_up = not examples or not examples.keys() <= {port.name for port in inputs}
    if made_up:
        shapes = [[1 if size == VARIABLE else size for size in port.shape] for port in inputs]
        # Only a Python model runs in a process of its own, where values that it does not expect harm nobody.
        if (
            target.format is not Format.PYTHON
            or spec.tests_in_force
            or any(port.data_type == "BYTES" for port in inputs)
            or not 0 < sum(map(math.prod, shapes)) <= _MAX_MADE_UP_VALUES
        ):
            return False, None
        tensors = [
            Packed.of(port.name, port.data_type, shape, [1] * math.prod(shape))
            for port, shape in zip(inputs, shapes, strict=True)
        ]
    else:
        tensors = [Packed.of_tensor(each) for each in examples.values()]
    exchange = Exchange(tuple(tensors))
    try:
        answer = loaded.ask(exchange)
        if missing := [port.name for port in outputs if port.name not in answer]:
            raise Refused(f"the answer has no output {missing[0]!r}")
    except Refused as error:
        if not made_up:
            raise loaded.failed(exchange, f"of spec.exampleInputs fails: {error}") from None
        advice = "Give spec.tests or spec.exampleInputs that it accepts."
        if old and old.answers_made_up and not spec.rollback_to:
            problem = (
                f"of all ones fails, although the served version answered it. {advice} The error: {error}"
            )
            raise loaded.failed(exchange, problem) from None
        return False, f"It did not answer a request of all ones. {advice} The error: {error}"
    _require_finite(loaded, exchange, answer, spec)
    return made_up, f"It answered {'a request of all ones' if made_up else 'spec.exampleInputs'}."


def _require_finite(loaded: Loaded, exchange: Exchange, answer: dict[str, Packed], spec: Spec) -> None:
    if Check.FINITE not in spec.skip_checks and (problem := not_finite(answer.values())):
        raise loaded.failed(exchange, f"gets an answer whose {problem}")
