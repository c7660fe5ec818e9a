"""The Triton servers that load from one volume, acted on together."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress

from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError, StallingError
from triton_operator.triton import loading, polling
from triton_operator.triton.devices import devices_of
from triton_operator.triton.errors import Busy, Refused, Unreachable, pending
from triton_operator.triton.inference import run_tests
from triton_operator.triton.load_queue import Load, LoadAttempt
from triton_operator.triton.loading import Expectation
from triton_operator.triton.polling import PollingServers
from triton_operator.triton.processes import ProcessWatch
from triton_operator.triton.replica import Replica
from triton_operator.triton.state import Pod, ReplicaState
from triton_operator.triton.waiting import require_none_loading, time_limit, wait_for

NO_REPLICAS = "No Triton replica is running"
# In place of the tests' digest, where the version to test cannot be loaded. The replica's pod must not wait for them.
_NOT_RUN = ""

WatchAttempt = Callable[[Replica], AbstractContextManager[LoadAttempt]]
"""Surrounds the load and the tests of an unverified change on one replica."""


class Fleet:
    """The servers on the operator's shared volume, or the one server beside a mirror.

    A server in explicit mode is told what to load (loading.py), and one in poll mode is watched (polling.py). A server
    that does not answer is passed over, unless a method says otherwise, and catches up through `check`.
    """

    def __init__(
        self, urls: Iterable[str], load_timeout: float, headers: Mapping[str, str] | None = None
    ) -> None:
        self.replicas: list[Replica] = []
        self.load_timeout = load_timeout
        self.headers = dict(headers or {})
        """Sent with every call."""
        self.service_url: str | None = None
        """Where clients reach the replicas."""
        self._processes: dict[Replica, ProcessWatch] = {}
        self.update(urls)

    def update(self, urls: Iterable[str], pods: Mapping[str, Pod] | None = None) -> None:
        """Sets the replicas to those at `urls` and those of `pods`, whose keys are addresses too."""
        known, replicas = {replica.url: replica for replica in self.replicas}, []
        for address, pod in sorted({**dict.fromkeys(urls), **(pods or {})}.items()):
            replica = Replica(address, self.headers)
            replicas.append(known.get(replica.url, replica))
            replicas[-1].pod = pod
        self._processes = {replica: self.processes_of(replica) for replica in replicas}
        self.replicas = replicas

    def processes_of(self, replica: Replica) -> ProcessWatch:
        return self._processes.get(replica) or ProcessWatch(replica)

    def find_dead_processes(self) -> set[str]:
        """Returns the models whose process has died on some replica since the last call. `check` restarts those."""
        return {model for watch in self._processes.values() for model in watch.check()}

    def _modes(self) -> dict[Replica, bool]:
        """Returns the reachable replicas, each with whether it takes commands."""
        modes = {}
        for replica in self.replicas:
            with suppress(Unreachable):
                modes[replica] = replica.takes_commands()
        return modes

    def _commanded(self) -> list[Replica]:
        return [replica for replica, takes_commands in self._modes().items() if takes_commands]

    def polling(self) -> PollingServers:
        pollers = [replica for replica, takes_commands in self._modes().items() if not takes_commands]
        return PollingServers(pollers, self.load_timeout)

    def polls(self) -> bool | None:
        """Says whether any replica was in poll mode when it was last reached. None if no replica ever was."""
        self._modes()
        known = [replica.commanded for replica in self.replicas if replica.commanded is not None]
        return not all(known) if known else None

    def answers(self) -> bool:
        return bool(self._modes())

    def able_to_verify(self, first: str | None) -> list[Replica]:
        """Returns the replicas on which a change is verified, starting with the URL `first`. Raises if none answers.

        A pod that is kept out of the Service may be unable to load anything. So it is left out as long as any other
        pod answers, or it could refuse a change that works on all of those.
        """
        answering, causes = [], []
        for replica in sorted(self.replicas, key=lambda replica: replica.url != first):
            try:
                replica.takes_commands()
                answering.append(replica)
            except Unreachable as error:
                causes.append(replica.explain(error))
        if not answering:
            raise pending(causes[0] if causes else NO_REPLICAS)
        if not any(replica.takes_traffic for replica in answering):
            return answering
        return [replica for replica in answering if replica.takes_traffic or replica.url == first]

    def roll_out(
        self, wanted: Expectation, cancel: Cancellation, watch: WatchAttempt, first: str | None
    ) -> None:
        """Loads and tests a change on one replica after another. The first of them, the canary, must answer."""
        replicas = self.able_to_verify(first)
        for replica in replicas:
            try:
                with watch(replica) as attempt:
                    self._load_with_networks(replica, wanted, cancel, attempt)
                    self._test(replica, wanted)
            except Unreachable as error:
                if isinstance(error, Busy) or replica is replicas[0]:
                    raise pending(error) from None

    def check(self, wanted: Expectation, cancel: Cancellation, *, load: bool) -> tuple[ReplicaState, ...]:
        """Finds which replicas serve a published revision, and runs its tests on any that has not passed them.

        With `load`, a replica that lacks the revision, or whose process for it has died, is made to load it first.
        """
        states = []
        for replica in self.replicas:
            problem: ModelError | None = None
            reloaded, devices = False, tuple[str, ...]()
            try:
                reloaded = self._ensure_served(replica, wanted, cancel, load=load)
                devices = self.devices_on(replica, wanted)
            except Unreachable as error:
                problem = pending(replica.explain(error))
            except StallingError as error:
                problem = error
                replica.failing.add(wanted.model)
            incident = self.processes_of(replica).incident([wanted.model, *wanted.networks])
            states.append(ReplicaState(replica.url, replica.pod, problem, reloaded, incident, devices))
        return tuple(states)

    def restart_dead(self, wanted: Expectation, cancel: Cancellation) -> None:
        """Restarts a published revision's dead processes, and loads nothing else. `check` reports what stays dead."""
        for replica in self.replicas:
            with suppress(Unreachable, StallingError):
                for model, version in self.processes_of(replica).dead_among([wanted.model, *wanted.networks]):
                    self._restart(replica, model, version, wanted, cancel)

    def devices_on(self, replica: Replica, wanted: Expectation) -> tuple[str, ...]:
        """Returns the kinds of device that a replica serves a model on. The replica is asked once after each load."""
        if not replica.devices.get(wanted.model):
            replica.devices[wanted.model] = devices_of(replica, wanted.model, wanted.version)
        return replica.devices[wanted.model]

    def _ensure_served(
        self, replica: Replica, wanted: Expectation, cancel: Cancellation, *, load: bool
    ) -> bool:
        """Raises unless the replica serves the model and passes its tests. Says whether it had to load the model."""
        dead = self.processes_of(replica).dead_among([wanted.model, *wanted.networks])
        serves = loading.serves(replica, wanted)
        if dead or not serves:
            replica.tested.pop(wanted.model, None)
            if not load:
                replica.tested[wanted.model] = _NOT_RUN
                why = "has lost the process of" if dead else "does not serve"
                raise Unreachable(f"Triton at {replica.url} {why} version {wanted.version}")
        for model, version in dead:
            self._restart(replica, model, version, wanted, cancel)
        if load and not (serves and replica.loaded.get(wanted.model) == wanted.identity):
            self._load_with_networks(replica, wanted, cancel, None)
            self._test_published(replica, wanted)
        elif wanted.tests and replica.tested.get(wanted.model) != wanted.tests_digest:
            self._test_published(replica, wanted)
        elif load:
            replica.failing.discard(wanted.model)  # its tests may have been removed, or its process restarted
        return bool(dead) or not serves

    def _restart(
        self, replica: Replica, model: str, version: int, wanted: Expectation, cancel: Cancellation
    ) -> None:
        """Has Triton load a version again whose process has died.

        Triton reloads a version only if its folder has a newer timestamp. An unload is no alternative: that of a dead
        process never ends, and it would take the other versions and the model's ensembles with it.
        """
        assert wanted.repository
        with suppress(FileNotFoundError):
            os.utime(wanted.repository / model / str(version))
        commanded = replica.takes_commands()
        if commanded:
            try:
                replica.load(Load(model, self.load_timeout, cancel))
            except Refused as error:
                raise loading.load_failed(replica, wanted, error) from None
        self.processes_of(replica).note_restart((model, version), 0 if commanded else polling.NOTICE_SECONDS)
        if not commanded:
            raise Busy(f"Triton at {replica.url} restarts version {version} of {model!r} at its next poll")

    def _load_with_networks(
        self, replica: Replica, wanted: Expectation, cancel: Cancellation, attempt: LoadAttempt | None
    ) -> None:
        cancel.check()
        replica.loaded.pop(wanted.model, None)
        replica.tested.pop(wanted.model, None)
        self.load_networks(replica, wanted.networks, cancel, attempt)
        self._load(replica, wanted, cancel, attempt)
        replica.loaded[wanted.model] = wanted.identity
        replica.devices.clear()  # also those of the ensembles that use the model

    def _test(self, replica: Replica, wanted: Expectation) -> None:
        try:
            run_tests(replica, wanted.model, wanted.version, wanted.tests)
        except StallingError:
            replica.loaded.pop(wanted.model, None)
            raise
        if wanted.tests:
            replica.tested[wanted.model] = wanted.tests_digest
        replica.failing.discard(wanted.model)

    def _test_published(self, replica: Replica, wanted: Expectation) -> None:
        """Runs a published revision's tests. A test that gets no answer in time counts as failed until it does."""
        try:
            self._test(replica, wanted)
        except Busy:
            replica.failing.add(wanted.model)
            raise

    def load_networks(
        self, replica: Replica, names: Iterable[str], cancel: Cancellation, attempt: LoadAttempt | None
    ) -> None:
        """Loads the networks of a text model that a replica lacks. A network never changes, so none is reloaded."""
        for name in names:
            if not replica.ready_versions(name):
                self._load(replica, Expectation(name, (1,), name), cancel, attempt)

    def _load(
        self, replica: Replica, wanted: Expectation, cancel: Cancellation, attempt: LoadAttempt | None
    ) -> None:
        if replica.takes_commands():
            loading.command(replica, wanted, Load(wanted.model, self.load_timeout, cancel, attempt=attempt))
        else:
            if attempt:
                attempt.start()
            polling.await_load(replica, wanted, self.load_timeout, cancel)

    def forget(self, model: str) -> None:
        """Makes the next `check` load and test a model on every replica, as when its files have changed."""
        for replica in self.replicas:
            replica.loaded.pop(model, None)
            replica.tested.pop(model, None)

    def serving_any(self, model: str, versions: set[int]) -> list[Replica]:
        """Returns the replicas that serve one of these versions."""
        serving = []
        for replica in self.replicas:
            with suppress(Unreachable):
                serving += [replica] if replica.ready_versions(model) & versions else []
        return serving

    def holds_other_versions(self, model: str, versions: set[int]) -> bool:
        """Says whether a replica has a version loaded that is not one of these, or is still unloading any."""
        for replica in self.replicas:
            with suppress(Unreachable):
                for number, version in replica.versions(model).items():
                    if version.state == "UNLOADING" or (version.state == "READY" and number not in versions):
                        return True
        return False

    def is_loading(self, model: str) -> bool:
        for replica in self.replicas:
            with suppress(Unreachable):
                if replica.is_loading(model):
                    return True
        return False

    def await_idle(self, model: str) -> None:
        """Waits for the loads that we commanded to end. Taking away a Python version that is loading hangs Triton."""
        seconds = time_limit(self.load_timeout)
        require_none_loading(
            model, wait_for(self._commanded(), lambda each: not each.is_loading(model), seconds)
        )

    def unload(self, model: str) -> None:
        """Unloads a model from the servers in explicit mode, and waits a while for them to let go of its files."""
        self.forget(model)
        commanded = self._commanded()
        for replica in commanded:
            with suppress(Unreachable, Refused):
                replica.unload(model)
        self.await_unloaded(model, commanded)

    def evict(self, model: str) -> bool:
        """Unloads a model whose directory is gone. Returns False if some replica may still have it afterwards."""
        certain = True
        for replica in self.replicas:
            try:
                certain &= model not in replica.loads.running()
                # A model that the index still lists has a directory in another of the server's repositories.
                if replica.ready_versions(model) and not replica.versions(model) and replica.takes_commands():
                    replica.unload(model)
            except (Unreachable, Refused):
                certain = False
        return certain

    def await_unloaded(self, model: str, among: Sequence[Replica]) -> None:
        def unloaded(replica: Replica) -> bool:
            # The index leaves out a model whose directory is gone, even while it is served.
            states = replica.versions(model).values()
            return all(each.state == "UNAVAILABLE" for each in states) and not replica.ready_versions(model)

        wait_for(among, unloaded, time_limit(self.load_timeout))
