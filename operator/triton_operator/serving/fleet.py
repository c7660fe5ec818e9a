"""The Triton replicas that share the volume, acted on together."""

import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass

from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError, Reason, StallingError, TransientError
from triton_operator.serving import loading
from triton_operator.serving.errors import Busy, Refused, Unreachable
from triton_operator.serving.inference import run_tests
from triton_operator.serving.load_queue import Attempt, Load
from triton_operator.serving.loading import Expectation
from triton_operator.serving.replica import Replica

_UNLOAD_SECONDS = 30.0
# From reading a config to showing its load in the index, a poll takes as long as a scan of the repository.
_SCAN_SECONDS = 1.0
_NO_REPLICAS = "No Triton replica is running"

Attempts = Callable[[Replica], AbstractContextManager[Attempt]]
"""Surrounds the load and the tests of an unverified change on one replica."""


@dataclass(frozen=True)
class ReplicaCount:
    loaded: int
    total: int
    problem: ModelError | None = None
    reloaded: tuple[str, ...] = ()
    """The replicas that lacked the model and have just been given it."""


def pending(cause: object) -> TransientError:
    return TransientError(Reason.LOAD_PENDING, f"{cause}. This is retried.")


def _refuse_busy(model: str, busy: list[Replica]) -> None:
    if busy:
        raise pending(
            f"Triton at {busy[0].url} is still loading {model!r}, which cannot be taken away meanwhile. "
            "If the load hangs, restart that server"
        )


class Fleet:
    def __init__(self, urls: Iterable[str], load_timeout: float) -> None:
        self.replicas: list[Replica] = []
        self.load_timeout = load_timeout
        self.service_url: str | None = None
        """Where clients reach the replicas."""
        self.update(urls)

    def update(self, urls: Iterable[str]) -> None:
        known = {replica.url: replica for replica in self.replicas}
        self.replicas = [known.get(replica.url, replica) for replica in map(Replica, sorted(set(urls)))]

    def _modes(self) -> dict[Replica, bool]:
        """The reachable replicas, and whether each takes commands."""
        modes = {}
        for replica in self.replicas:
            with suppress(Unreachable):
                modes[replica] = replica.takes_commands()
        return modes

    def _reachable(self, *, commanded: bool) -> list[Replica]:
        return [replica for replica, takes_commands in self._modes().items() if takes_commands == commanded]

    def polls(self) -> bool | None:
        """Whether any replica polled when it was last reached. None if none ever was."""
        self._modes()
        known = [replica.commanded for replica in self.replicas if replica.commanded is not None]
        return not all(known) if known else None

    def answers(self) -> bool:
        return bool(self._modes())

    def reachable(self) -> list[Replica]:
        """Lists the replicas that answer, or raises if none does."""
        if replicas := list(self._modes()):
            return replicas
        urls = ", ".join(replica.url for replica in self.replicas)
        raise pending(f"Triton at {urls} is unreachable" if urls else _NO_REPLICAS)

    def roll_out(
        self, wanted: Expectation, cancel: Cancellation, attempts: Attempts, first: str | None
    ) -> None:
        """Loads and tests a change on one replica after another. Unreachable ones catch up later."""
        replicas = sorted(self.reachable(), key=lambda replica: replica.url != first)
        for replica in replicas:
            try:
                with attempts(replica) as attempt:
                    self._load_and_test(replica, wanted, cancel, attempt)
            except Unreachable as error:
                if isinstance(error, Busy) or replica is replicas[0]:
                    raise pending(error) from None

    def converge(self, wanted: Expectation, cancel: Cancellation, *, load: bool) -> ReplicaCount:
        """Counts the replicas that serve a verified revision, after loading it where `load` allows."""
        replicas = self.replicas
        problems: list[ModelError] = [] if replicas else [pending(_NO_REPLICAS)]
        loaded, reloaded = 0, []
        for replica in replicas:
            try:
                serves = loading.serves(replica, wanted)
                if load and not (serves and replica.confirmed.get(wanted.model) == wanted.identity):
                    self._load_and_test(replica, wanted, cancel)
                    reloaded += [] if serves else [replica.url]
                elif not serves:
                    raise Unreachable(f"Triton at {replica.url} does not serve version {wanted.version}")
                loaded += 1
            except Unreachable as error:
                problems.append(pending(error))
            except StallingError as error:
                problems.insert(0, error)
        return ReplicaCount(loaded, len(replicas), problems[0] if problems else None, tuple(reloaded))

    def _load_and_test(
        self, replica: Replica, wanted: Expectation, cancel: Cancellation, attempt: Attempt | None = None
    ) -> None:
        cancel.check()
        replica.confirmed.pop(wanted.model, None)
        if replica.takes_commands():
            loading.command(replica, wanted, Load(wanted.model, self.load_timeout, cancel, attempt=attempt))
        else:
            if attempt:
                attempt.start()
            loading.watch(replica, wanted, self.load_timeout, cancel)
        run_tests(replica, wanted.model, wanted.version, wanted.tests)
        replica.confirmed[wanted.model] = wanted.identity

    def forget(self, model: str) -> None:
        """Drops what is known of a model whose files changed, so that every replica loads it again."""
        for replica in self.replicas:
            replica.confirmed.pop(model, None)

    def pollers_serve(self, model: str, versions: set[int]) -> bool:
        serving = []
        for replica in self._reachable(commanded=False):
            with suppress(Unreachable):
                serving.append(replica.ready_versions(model) >= versions)
        return all(serving)

    def await_idle(self, model: str) -> None:
        """Waits for commanded loads. Taking away a Python version that is loading hangs the server."""
        commanded = self._reachable(commanded=True)
        _refuse_busy(model, self._await(commanded, lambda each: not each.is_loading(model)))

    def await_handover(self, model: str, leaving: set[int], staying: set[int], *, certain: bool) -> None:
        """Waits for polling servers to act on a config that passes over `leaving`, if it is `certain` that they do.

        The index shows no reload of a served version. Polls take turns, so a later one proves its end.
        """

        def moved_on(replica: Replica) -> bool:
            if not replica.ready_versions(model) & leaving:
                return True
            states = (state for number, state in replica.versions(model).items() if number in staying)
            return any(state.state == "LOADING" or state.failed for state in states)

        pollers = self._reachable(commanded=False)
        self._await(pollers, moved_on, patient=certain and all(each.seen_polling for each in pollers))

    def await_released(self, model: str, leaving: set[int], *, patient: bool) -> None:
        """Waits until no polling server is loading these versions, or about to."""

        def idle(replica: Replica) -> bool:
            return not replica.versions_loading(model) & leaving

        pollers = self._reachable(commanded=False)
        _refuse_busy(model, self._await(pollers, idle, hold=_SCAN_SECONDS, patient=patient))

    def unload(self, model: str) -> None:
        """Unloads where commands are taken. The call returns at once, while the files are still in use."""
        self.forget(model)
        commanded = self._reachable(commanded=True)
        for replica in commanded:
            with suppress(Unreachable, Refused):
                replica.unload(model)
        self.await_unloaded(model, commanded)

    def is_loading(self, model: str) -> bool:
        for replica in self.replicas:
            with suppress(Unreachable):
                if replica.is_loading(model):
                    return True
        return False

    def evict(self, model: str) -> bool:
        """Unloads a model whose directory is gone from each replica that still has it. Says whether none can."""
        certain = True
        for replica in self.replicas:
            try:
                certain &= model not in replica.loads.running()
                # If the index lists it, it has a directory in another of the server's repositories.
                if replica.ready_versions(model) and not replica.versions(model) and replica.takes_commands():
                    replica.unload(model)
            except (Unreachable, Refused):
                certain = False
        return certain

    def await_unloaded(self, model: str, among: list[Replica]) -> None:
        def unloaded(replica: Replica) -> bool:
            # The index leaves out a model whose directory is gone, even while it is served.
            states = replica.versions(model).values()
            return all(each.state == "UNAVAILABLE" for each in states) and not replica.ready_versions(model)

        self._await(among, unloaded)

    def _await(
        self,
        among: list[Replica],
        done: Callable[[Replica], bool],
        *,
        hold: float = 0,
        patient: bool = False,
    ) -> list[Replica]:
        """Waits a while for all that are reachable to be done for `hold` seconds. Returns those that are not.

        A `patient` wait lasts as long as a load may.
        """
        since = time.monotonic()
        deadline = since + (self.load_timeout if patient else min(_UNLOAD_SECONDS, self.load_timeout))
        while True:
            asked, waiting = time.monotonic(), []
            for replica in among:
                with suppress(Unreachable):
                    waiting += [] if done(replica) else [replica]
            if waiting:
                since = time.monotonic()
            if (waiting and since > deadline) or (not waiting and asked - since >= hold):
                return waiting
            time.sleep(loading.POLL_SECONDS)
