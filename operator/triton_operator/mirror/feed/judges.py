"""Has one mirror of each pool prove a change before it is published.

Pools differ in image and hardware, so each gets its say. A mirror first fetches the files, then runs the trial,
and then rolls the change out as the canary. Its order stands until the pass has a verdict, and it keeps what it
has done for as long.
"""

import math
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from triton_operator.api.spec import Source, Spec
from triton_operator.api.tensors import ModelTest
from triton_operator.api.uri import shown
from triton_operator.cancellation import Cancellation
from triton_operator.errors import StallingError
from triton_operator.inspection.exchanges import Exchanges
from triton_operator.inspection.npz import AnyTest, FileTest
from triton_operator.mirror.feed.catalog import files_of, offer_of
from triton_operator.mirror.feed.mirrors import Mirrors, Standing
from triton_operator.mirror.feed.roster import Mirror
from triton_operator.mirror.messages import TEST_FILES, Ensemble, Order, Result, Task, TrialOrder
from triton_operator.modelconfig import render
from triton_operator.repository import stored_tests
from triton_operator.repository.digest import FileEntry, hash_file
from triton_operator.repository.record import Revision
from triton_operator.repository.store import ModelStore
from triton_operator.rollout.attempts import change_of
from triton_operator.rollout.ensembles import User
from triton_operator.rollout.trial import Proof
from triton_operator.serving.errors import pending

# A mirror that has not got the files after this long is joined by another. The wait doubles each time.
PATIENCE_SECONDS = 10.0
# A source's address may be signed, and a mirror has no use for it.
_WITHHELD = Source(uri="s3://withheld/model")


class Judges:
    """The mirrors that prove one change, for one pass."""

    def __init__(self, mirrors: Mirrors, store: ModelStore, cancel: Cancellation, *, required: bool) -> None:
        """They are not `required` if replicas on the shared volume can judge instead."""
        self._mirrors, self._store, self._cancel, self._required = mirrors, store, cancel, required
        self._chosen: list[Mirror] | None = None

    def try_out(
        self,
        spec: Spec,
        old: Revision | None,
        target: Revision,
        versions: tuple[int, ...],
        exchanges: Exchanges,
        users: Sequence[User],
    ) -> list[Proof]:
        proofs = []
        for mirror in self._choose(target):
            files: dict[str, Path] = {}
            tests = self._portable(self._store.name, stored_tests.with_files(self._store, spec.tests), files)
            ensembles = tuple(
                Ensemble(
                    user.name,
                    user.owner,
                    user.version,
                    render(user.config),
                    self._portable(user.name, user.tests, files),
                )
                for user in users
                if user.name in mirror.report.models
            )
            asked = spec.model_copy(
                update={"source": _WITHHELD, "tests": [] if spec.rollback_to else list(tests)}
            )
            trial = TrialOrder(asked, old and replace(old, origins={}), versions, exchanges, ensembles)
            found = self._outcome(mirror, self._give(mirror, Task.TRIAL, target, files, trial=trial)).findings
            assert found
            unfit = {
                number: StallingError(each.reason, each.on(mirror.name).message)
                for number, each in found.unfit.items()
            }
            proofs.append(Proof(found.note, found.takes_zeros, found.answered, unfit))
        return proofs

    def roll_out(self, target: Revision, tests: Sequence[AnyTest], *, proven: bool) -> None:
        """Has each of them serve the change under its own name, and run its tests."""
        for mirror in self._choose(target):
            files: dict[str, Path] = {}
            portable = self._portable(self._store.name, tests, files)
            self._outcome(mirror, self._give(mirror, Task.ROLLOUT, target, files, portable, proven=proven))

    def _choose(self, target: Revision) -> list[Mirror]:
        if self._chosen is None:
            catalog, roster = self._mirrors.catalog, self._mirrors.roster
            pools, named = (
                catalog.pools_for(self._store.name, target.pools),
                catalog.named_pools(target.pools),
            )
            if self._required and not roster.mirrors(named):
                raise pending(f"No mirror of the pool {' or '.join(sorted(named))} has checked in")
            candidates = filter(None, (roster.mirrors([pool]) for pool in sorted(pools)))
            self._chosen = [self._first_to_fetch(self._ranked(each, target), target) for each in candidates]
        return self._chosen

    def _ranked(self, mirrors: list[Mirror], target: Revision) -> list[Mirror]:
        """Orders a pool's mirrors by fitness, leaving out those whose verdict would count for less than another's."""
        model = self._store.name
        # A change that may have killed one server must not go on to the others.
        if suspects := [each for each in mirrors if each.holding(model).suspect_of == change_of(target)]:
            return suspects[:1]
        answering = [each for each in mirrors if not each.report.unreachable] or mirrors
        fit = [each for each in answering if each.takes_traffic] or answering
        return sorted(
            fit, key=lambda each: (bool(each.holding(model).problem), not self._mirrors.standing(each, model))
        )

    def _first_to_fetch(self, waiting: list[Mirror], target: Revision) -> Mirror:
        """Asks one mirror to fetch the files, and one more whenever those asked are slow, full or gone."""
        asked: dict[Mirror, str] = {}

        def results() -> dict[Mirror, Result | None]:
            return {
                each: self._result(each, order)
                for each, order in asked.items()
                if self._mirrors.roster.has(each)
            }

        def winner() -> Mirror | None:
            return next((each for each, result in results().items() if result and not result.problem), None)

        for number, mirror in enumerate(waiting, 1):
            asked[mirror] = self._give(mirror, Task.FETCH, target, {})
            patience = PATIENCE_SECONDS * 2 ** (number - 1) if number < len(waiting) else math.inf
            self._mirrors.roster.wait_for(lambda: winner() or all(results().values()), patience, self._cancel)
            if found := winner():
                return found
        self._outcome(waiting[0], asked[waiting[0]])
        return waiting[0]

    def _give(
        self,
        mirror: Mirror,
        task: Task,
        target: Revision,
        test_files: dict[str, Path],
        tests: Iterable[ModelTest] = (),
        *,
        proven: bool = True,
        trial: TrialOrder | None = None,
    ) -> str:
        entries = {name: FileEntry(path.stat().st_size, hash_file(path)) for name, path in test_files.items()}
        offer = offer_of(target, tests, self._store.staged, self._store.live)
        order = Order(uuid.uuid4().hex, task, offer, proven, trial, entries)
        files = files_of(target) | {f"{TEST_FILES}/{name}": entry for name, entry in entries.items()}
        elsewhere = {f"{TEST_FILES}/{name}": path for name, path in test_files.items()}
        self._mirrors.give(mirror, self._store.name, Standing(order, files, elsewhere))
        return order.id

    def _result(self, mirror: Mirror, order: str) -> Result | None:
        result = mirror.holding(self._store.name).result
        return result if result and result.order == order else None

    def _outcome(self, mirror: Mirror, order: str) -> Result:
        """Waits for an order's result, and raises its problem. The mirror has timeouts for each thing that it does."""
        roster = self._mirrors.roster
        roster.wait_for(lambda: self._result(mirror, order) or not roster.has(mirror), math.inf, self._cancel)
        if not (result := self._result(mirror, order)):
            raise pending(f"Mirror {mirror.name} went away while it was trying the change")
        if result.problem:
            raise result.problem.on(mirror.name, mirror.killed)
        return result

    def _portable(
        self, model: str, tests: Iterable[AnyTest], files: dict[str, Path]
    ) -> tuple[ModelTest, ...]:
        """Gives tests without the queries of their files' addresses, and adds those files to `files`."""
        portable = []
        for test in tests:
            if isinstance(test, FileTest):
                file = shown(test.test.file or "")
                files[f"{model}/{stored_tests.path_of(self._store, file).name}"] = test.path
                test = test.test.model_copy(update={"file": file})
            portable.append(test)
        return tuple(portable)
