"""The running mirror, which starts a pass for each model that is due, and reports their state.

A model is due when the operator wants something else of it, when Triton has begun or ceased to serve it, and
every so often, which is how damage to the volume is found and a failure retried.
"""

import logging
import math
import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from prometheus_client import generate_latest

from triton_operator.api.spec import is_model_name
from triton_operator.cancellation import Cancellation, Cancelled
from triton_operator.errors import Reason
from triton_operator.health import Health
from triton_operator.mirror.messages import DesiredState, ErrorReport, MirrorReport, ModelReport, OrderResult
from triton_operator.mirror.sidecar import readiness
from triton_operator.mirror.sidecar.client import FeedClient
from triton_operator.mirror.sidecar.connection import FeedConnection
from triton_operator.mirror.sidecar.passes import DesiredModel, MirrorPass
from triton_operator.replicas.load_metrics import LoadMetrics
from triton_operator.repository.network_folders import model_of
from triton_operator.repository.volume import Volume, VolumeBusy
from triton_operator.rollout import leftovers
from triton_operator.sources.transfer.remote import downloaded_bytes
from triton_operator.triton import processes
from triton_operator.triton.errors import Down, Unreachable
from triton_operator.triton.fleet import Fleet
from triton_operator.triton.state import Pod

logger = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_STALL_SECONDS = 180.0
_MAX_PASSES = 8
CHECK_SECONDS = 5.0
_CHECKS_PER_SECOND = 20
# A failed load is retried soon, which costs clients nothing. Each retry of a failed test shows them wrong answers.
_LONGEST_DELAY, _DELAY_AFTER_TEST = 60.0, 3600.0


@dataclass
class _Model:
    """What the operator wants of one model, what the mirror last reported, and when its next pass is due."""

    desired: DesiredModel = field(default_factory=DesiredModel)
    report: ModelReport = field(default_factory=ModelReport)
    due: float = 0
    running: Cancellation | None = None
    passes: int = 0
    """Since the mirror or its Triton started."""
    failures: int = 0
    index_changed: bool = False
    """Triton has begun or ceased to serve a version since the last pass began."""

    def is_due(self, now: float) -> bool:
        # A load or a test that fails changes the index too, and must not be repeated for that.
        return not self.running and (self.due <= now or (self.index_changed and not self.failures))


class Sidecar:
    """The mirror's main loop. It schedules the passes, watches its Triton, and decides whether the pod is ready.

    `_lock` guards the models and the desired state. Passes, the sweep and the connection have threads of their own.
    """

    def __init__(
        self,
        feed: FeedClient,
        volume: Volume,
        fleet: Fleet,
        pool: str,
        health_address: tuple[str, int] | None = None,
        *,
        wait_for_models: bool = True,
    ) -> None:
        self._feed, self._volume, self._fleet, self._pool = feed, volume, fleet, pool
        self._health_address, self._wait_for_models = health_address, wait_for_models
        self._replica = fleet.replicas[0]
        self._replica.pod = Pod(feed.name, takes_traffic=True)  # so that its start is waited for
        self._complete = volume.state / "complete"
        """A file with the pool's name, written once the volume has held all of that pool's models."""
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._models: dict[str, _Model] = {}
        self._desired: DesiredState | None = None
        self._unreachable: str | None = "Triton has not been asked yet"
        self._loaded: set[tuple[str, int]] = set()
        self._kept_out_by_failure = False
        self.connection = FeedConnection(feed, MirrorReport(pool, feed.instance), self._take)
        self.health = Health(_STALL_SECONDS)

    def run(self, stop: Cancellation) -> None:
        self._find_models()
        self._look_at_triton()
        self.connection.open()
        threading.Thread(target=self._sweep, args=(stop,), name="sweep", daemon=True).start()
        threading.Thread(target=self._watch_processes, args=(stop,), name="processes", daemon=True).start()
        looked = time.monotonic()
        while not stop.cancelled:
            self.health.beat()
            if time.monotonic() - looked >= _TICK_SECONDS:
                self._look_at_triton()
                looked = time.monotonic()
            with self._lock:
                self._start_passes()
                self._decide_readiness()
                self._update_report()
            self._wake.wait(_TICK_SECONDS / 4)
            self._wake.clear()
        with self._lock:
            for model in self._models.values():
                if model.running:
                    model.running.cancel(resumable=True)
        self.connection.close()

    def metrics(self) -> bytes:
        downloaded = f"triton_operator_mirror_downloaded_bytes_total {downloaded_bytes()}\n"
        return downloaded.encode() + generate_latest(LoadMetrics(self._fleet))

    def _find_models(self) -> None:
        self._volume.open()
        for name in filter(is_model_name, {*self._volume.recorded_models(), *self._volume.staged_models()}):
            self._models[name] = _Model()
            # A restart is how a person asks for another try of a model that killed the server.
            self._volume.store(name).attempts.unlink(missing_ok=True)

    def _take(self, state: DesiredState | None, strays: Iterable[str] = ()) -> None:
        """Gives each model its part of a new desired state. With None, applies the last one to newly found `strays`."""
        with self._lock:
            if not (state := state or self._desired):
                return
            held = set(state.held)
            for name in filter(is_model_name, {*self._models, *state.offered, *state.orders, *strays}):
                model = self._models.setdefault(name, _Model())
                before, desired = (
                    model.desired,
                    DesiredModel(
                        state.offered.get(name),
                        state.orders.get(name),
                        name in held,
                        state.volume,
                        state.uploads.get(name),
                    ),
                )
                if desired == before:
                    continue
                if model.running and (
                    before.identity != desired.identity or before.order not in (None, desired.order)
                ):
                    model.running.cancel()
                if len({each.requested_at for each in (before.published, desired.published) if each}) > 1:
                    self._fleet.forget(name)
                model.desired, model.due, model.failures = desired, 0, 0
            self._desired = state
        self._wake.set()

    def _watch_processes(self, stop: Cancellation) -> None:
        with suppress(Cancelled):
            while True:
                stop.sleep(processes.CHECK_SECONDS)
                died = set(map(model_of, self._fleet.find_dead_processes()))
                with self._lock:
                    for name in died & self._models.keys():
                        self._models[name].due = 0

    def _sweep(self, stop: Cancellation) -> None:
        with suppress(Cancelled):
            while True:
                stop.sleep(_TICK_SECONDS)
                with suppress(OSError, VolumeBusy):  # Each pass reports what is wrong with the volume.
                    self._volume.open()
                    leftovers.sweep(self._volume, self._fleet)
                    with os.scandir(self._volume.root / self._volume.subpath) as entries:
                        strays = {each.name for each in entries if each.is_dir()} - self._models.keys()
                    if any(map(is_model_name, strays)):
                        self._take(None, strays)

    def _look_at_triton(self) -> None:
        """Reads Triton's index, and makes the models due whose state in it has changed."""
        try:
            index = self._replica.index()
            if self._unreachable:
                self._replica.takes_commands()
        except Unreachable as error:
            with self._lock:
                self._unreachable = str(error)
                if isinstance(error, Down):  # A server that is only slow must not lose its traffic.
                    self.health.not_ready, self._loaded = self._unreachable, set()
                    for model in self._models.values():
                        model.report, model.passes = replace(model.report, served=None), 0
            return
        loaded = {
            (name, number) for name in index for number, each in index[name].items() if each.state == "READY"
        }
        with self._lock:
            changed = (
                self._models.keys() if self._unreachable else {model_of(n) for n, _ in loaded ^ self._loaded}
            )
            for name in changed & self._models.keys():
                self._models[name].index_changed = True
                if self._unreachable:
                    self._models[name].due = 0
            self._loaded, self._unreachable = loaded, None

    def _start_passes(self) -> None:
        if self._desired is None and not self.connection.offline:
            return  # an unfinished rollout is withdrawn only if the operator cannot say that it is wanted
        now = time.monotonic()
        running = {name for name, model in self._models.items() if model.running}
        due = [name for name, model in self._models.items() if model.is_due(now)]
        busy = running.union(due)
        free = [name for name in due if not (busy - {name}).intersection(self._comes_after(name))]
        # Models that call each other would wait for ever.
        for name in sorted(free or ([] if running else due[:1]), key=lambda name: self._models[name].due):
            model = self._models[name]
            if len(running) < _MAX_PASSES or model.desired.order:
                running.add(name)
                model.running, model.due, model.index_changed = Cancellation(), math.inf, False
                threading.Thread(target=self._pass, args=(name, model), name=name, daemon=True).start()

    def _comes_after(self, name: str) -> list[str]:
        """Returns the models whose passes must come first. Members go in before their ensembles, and out after them."""
        desired = self._models[name].desired
        if desired.published or desired.order or desired.held:
            return list(desired.published.needs) if desired.published else []
        return self._volume.ensembles_using(name)

    def _pass(self, name: str, model: _Model) -> None:
        assert model.running
        desired, before = model.desired, model.report
        after: ModelReport | None = before

        def show(progress: str) -> None:
            with self._lock:
                model.report = replace(model.report, progress=progress)

        try:
            with self._volume.exclusive(name, model.running):
                after = MirrorPass(self._feed, self._volume, self._fleet, name, model.running, show).run(
                    desired, before
                )
        except Cancelled:
            pass
        except Exception as error:
            logger.exception("%s: the pass failed", name)
            message = f"The mirror failed with {type(error).__name__}. Its log has the details."
            problem, asked = ErrorReport(Reason.INTERNAL_ERROR, message), desired.order or desired.upload
            result = OrderResult(asked, problem) if asked else None
            after = replace(before, wanted=desired.identity, problem=problem, result=result)
        if after and after.problem and after.problem != before.problem:
            logger.warning("%s: %s", name, after.problem.message, extra={"reason": after.problem.reason})
        with self._lock:
            model.running, model.report, model.passes = None, after or ModelReport(), model.passes + 1
            model.failures = model.failures + 1 if model.report.problem else 0
            model.due = min(model.due, time.monotonic() + self._delay(model))
            if after is None and model.desired == desired:
                del self._models[name]
            if model.report.served != before.served:
                for other in self._models.values():
                    if (
                        other is not model
                        and other.desired.published
                        and name in other.desired.published.needs
                    ):
                        other.due = 0
        self._wake.set()

    def _delay(self, model: _Model) -> float:
        problem = model.report.problem
        if not problem:
            return CHECK_SECONDS + len(self._models) / _CHECKS_PER_SECOND
        if problem.reason is Reason.TEST_FAILED and not self.health.not_ready:
            return _DELAY_AFTER_TEST
        return min(2.0 ** min(model.failures - 1, 20), _LONGEST_DELAY)

    def _decide_readiness(self) -> None:
        was_ready = not self.health.not_ready
        if self._unreachable:
            why = None if was_ready else self._unreachable
        elif not self._wait_for_models:
            why = None
        elif self._desired and not self.connection.offline:
            why = self._why_kept_out(self._desired, in_service=was_ready)
        elif was_ready or (self.connection.offline and self._can_serve_alone()):
            why = None
        else:
            why = self.connection.offline or "Waiting for the operator"
        if why != self.health.not_ready:
            logger.info("%s", f"Not ready: {why}" if why else "Ready.")
        if self._wait_for_models and not (why or was_ready):
            with suppress(OSError):
                self._complete.write_text(self._pool, encoding="utf-8")
        self.health.not_ready = why

    def _why_kept_out(self, desired: DesiredState, *, in_service: bool) -> str | None:
        # The operator has yet to hear that this pod is out, or has failed a model.
        if desired.peers_lack is None:
            return None if in_service else self.health.not_ready
        reports = {name: model.report for name, model in self._models.items()}
        lacking = readiness.lacking_models(desired, reports, in_service=in_service)
        self._kept_out_by_failure = any(reports[name].problem for name in lacking & reports.keys())
        return readiness.describe(lacking, desired, reports) if lacking else None

    def _can_serve_alone(self) -> bool:
        """Says whether the pod may take traffic while the operator is down.

        It may if its volume has once held all of the pool's models, each of those has had a pass since the start, and
        the pod was not being kept out for a failure.
        """
        with suppress(OSError):
            complete = self._complete.read_text(encoding="utf-8") == self._pool
            return (
                complete
                and not self._kept_out_by_failure
                and all(each.passes for each in self._models.values())
            )
        return False

    def _update_report(self) -> None:
        report = MirrorReport(
            self._pool,
            self._feed.instance,
            ready=not self.health.not_ready,
            unreachable=self._unreachable,
            polls=self._replica.commanded is False,
            models={name: model.report for name, model in self._models.items()},
            health=self._health_address,
        )
        self.connection.report(report)
