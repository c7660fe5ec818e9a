"""Decides when each resource gets a pass.

Every resource has one asyncio loop, which runs a pass in a thread and then sleeps until its next one is due or
something wakes it: an edit, a change on a replica, or a change to a model that it depends on. So a resource
never has two passes at once, and any number of wake-ups make one pass. An edit or a delete also cancels the
pass that is running.

A pass waits its turn in the queue of its cause (queues.py). Only a few passes of a queue start at a time, because
passes that compute only compete for the GIL. A pass that is still running after a short head start is assumed to be
waiting for a transfer or a server, so the next pass may start beside it. That is how a small model gets past large
downloads.

No error ends a loop. If passes are queued and none can start, `stuck_for` grows and the liveness probe fails.
"""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Thread

from triton_operator.api.resource import ADOPT, FINALIZER, REQUESTED_AT, Metadata
from triton_operator.controller.claims import key_of
from triton_operator.controller.kube import Json
from triton_operator.controller.passes import PassResult, RunningPass
from triton_operator.controller.queues import Cause, Queue, Queues
from triton_operator.reconcile.retries import SOON_SECONDS

logger = logging.getLogger(__name__)

_HEAD_START_SECONDS = 0.3
# The head start grows by its own length for this many running passes of its queue. Otherwise, where each takes longer
# than that to compute, they would pile up and slow one another further.
_CROWD = 32
# While the process is busy and passes are ending, more of them would only cost memory, so the head start is renewed.
_BUSY_SHARE = 0.25
_MAX_HEAD_STARTS = 8
_FIRST_REPORT_SECONDS = 0.7
_REPORT_SECONDS = 2.0
_JITTER = 0.1
_THREAD_RETRY_SECONDS = 1.0


def trigger_of(body: Json) -> tuple[object, ...]:
    """Returns the fields of a resource whose change calls for a pass. The operator's own writes change none."""
    metadata = body["metadata"]
    annotations = metadata.get("annotations") or {}
    return (
        metadata["uid"],
        metadata["generation"],
        *(annotations.get(key) for key in (*REQUESTED_AT, ADOPT)),
    )


def first_cause(body: Json) -> Cause:
    """Says why a resource needs its first pass in this process. Its status shows what an earlier process left to do."""
    metadata, status = body["metadata"], body.get("status", {})
    observed = status.get("observedGeneration", -1)
    if "deletionTimestamp" in metadata:
        return Cause.EDIT
    if observed == -1:
        return Cause.NEW
    annotations = metadata.get("annotations") or {}
    requested = Metadata.model_construct(name=metadata["name"], annotations=annotations).requested_at
    if observed != metadata["generation"] or requested not in (None, status.get("lastHandledReconcileAt")):
        return Cause.EDIT
    holds = {each["type"]: each["status"] == "True" for each in status.get("conditions", ())}
    settled = holds.get("Ready") and holds.get("SourceAvailable", True) and not holds.get("Reconciling")
    return Cause.ROUTINE if settled else Cause.RETRY


@dataclass(eq=False)
class _Worker:
    """The state of one resource's loop."""

    wake: asyncio.Event = field(default_factory=asyncio.Event)
    cause: Cause = Cause.ROUTINE
    """The most urgent cause for another pass since the last pass began."""
    turn: asyncio.Future[Cause] | None = None
    """Ends the wait in a queue. Its result is the cause for which the pass starts."""
    trigger: tuple[object, ...] = ()
    attempt: RunningPass | None = None
    last: PassResult = field(default_factory=PassResult)
    changed_meanwhile: set[str] = field(default_factory=set)
    task: asyncio.Task[None] | None = None


class Scheduler:
    """Runs one loop for each resource. Its methods must be called from the event loop."""

    def __init__(self, run_pass: Callable[[RunningPass], PassResult]) -> None:
        self._run_pass = run_pass
        self._workers: dict[str, _Worker] = {}
        self._queues = Queues[_Worker]()
        self._stopping = False
        self._in_a_pass: set[_Worker] = set()
        self._dependants: dict[str, set[_Worker]] = {}
        self._queued = 0
        self._last_movement = time.monotonic()

    def observe(self, body: Json, *, deleted: bool = False) -> None:
        key, trigger = key_of(body), trigger_of(body)
        worker = self._workers.get(key)
        if self._stopping:
            return
        if worker and worker.trigger == trigger and not deleted:
            # `kubectl replace` drops the finalizer, and leaves the generation as it is.
            if FINALIZER not in body["metadata"].get("finalizers", ()) and not worker.attempt:
                self._wake(worker, Cause.NOTICE)
            return
        cause = Cause.EDIT if worker else first_cause(body)
        if worker is None:
            worker = self._workers[key] = _Worker()
            worker.task = asyncio.create_task(self._loop(key, worker))
        worker.trigger = trigger
        self._wake(worker, cause)
        if attempt := worker.attempt:
            seen, now = attempt.metadata, body["metadata"]
            if deleted or seen is None or seen.uid != now["uid"] or seen.generation < now["generation"]:
                attempt.cancel.cancel()

    def wake(self, keys: Iterable[str] | None = None) -> None:
        """Gives these resources a pass, or with None, all resources."""
        for key in self._workers if keys is None else keys:
            if worker := self._workers.get(key):
                self._wake(worker, Cause.ROUTINE if keys is None else Cause.NOTICE)

    def keys(self) -> set[str]:
        return set(self._workers)

    def stuck_for(self) -> float:
        """Says how long passes have been queued without one starting or reporting progress."""
        return time.monotonic() - self._last_movement if self._queued else 0

    async def stop(self, grace: float) -> None:
        """Cancels all passes and waits for them. A slower pass is abandoned, and the next operator resumes it."""
        self._stopping = True
        for worker in self._workers.values():
            worker.wake.set()
            if worker.attempt:
                worker.attempt.cancel.cancel(resumable=True)
        if tasks := [worker.task for worker in self._workers.values() if worker.task]:
            await asyncio.wait(tasks, timeout=grace)

    async def _loop(self, key: str, worker: _Worker) -> None:
        failures = 0
        while not self._stopping:
            trigger = worker.trigger
            result = await self._pass(key, worker)
            if result.model and (result.gone or result.fingerprint != worker.last.fingerprint):
                self._announce(result.model, worker)
            if worker.changed_meanwhile & result.depends_on:
                self._wake(worker, Cause.NOTICE)
            self._note_dependencies(worker, result)
            worker.last = result
            if result.gone and not worker.wake.is_set():
                del self._workers[key]
                return
            failures = failures + 1 if result.failed else 0
            wait = min(result.wait, 2 ** min(failures - 1, 20)) if result.wait and failures else result.wait
            with suppress(TimeoutError):
                async with asyncio.timeout(wait and wait * random.uniform(1, 1 + _JITTER)):
                    await worker.wake.wait()
            if worker.trigger != trigger:
                failures = 0

    def _wake(self, worker: _Worker, cause: Cause) -> None:
        worker.cause = min(worker.cause, cause)
        worker.wake.set()
        if self._queues.cause_of(worker):
            self._queues.add(worker, cause)
            self._give_turns()

    def _give_turns(self) -> None:
        for worker, cause in self._queues.take():
            # The event loop cancels every task when it closes.
            if worker.turn and not worker.turn.cancelled():
                worker.turn.set_result(cause)

    def _announce(self, model: str, origin: _Worker) -> None:
        """Wakes the resources that depend on a model. A resource that is in a pass is woken when that pass ends."""
        for worker in self._in_a_pass - {origin}:
            worker.changed_meanwhile.add(model)
        for worker in self._dependants.get(model, set()) - self._in_a_pass - {origin}:
            self._wake(worker, Cause.NOTICE)

    def _note_dependencies(self, worker: _Worker, result: PassResult) -> None:
        for model in worker.last.depends_on - result.depends_on:
            self._dependants[model].remove(worker)
            if not self._dependants[model]:
                del self._dependants[model]
        for model in result.depends_on:
            self._dependants.setdefault(model, set()).add(worker)

    async def _pass(self, key: str, worker: _Worker) -> PassResult:
        if not self._queued:
            self._last_movement = time.monotonic()
        self._queued += 1
        worker.turn = asyncio.get_running_loop().create_future()
        due = Cause.RETRY if worker.last.failed or worker.last.unfinished else Cause.ROUTINE
        self._queues.add(worker, min(worker.cause, due))
        self._give_turns()
        cause = await worker.turn
        attempt = RunningPass(key)
        done = await self._start(attempt, worker)
        self._queued -= 1
        self._last_movement = time.monotonic()
        if done:
            self._in_a_pass.add(worker)
            await self._head_start(done, self._queues.of[cause])
        self._queues.end_head_start(cause)
        self._give_turns()
        pause = _FIRST_REPORT_SECONDS
        while done and not done.done() and not (await asyncio.wait([done], timeout=pause))[0]:
            await self._report(attempt)
            pause = _REPORT_SECONDS
        self._queues.end(cause)
        self._give_turns()
        self._in_a_pass.discard(worker)
        worker.attempt = None
        return done.result() if done else PassResult()

    async def _start(self, attempt: RunningPass, worker: _Worker) -> asyncio.Future[PassResult] | None:
        """Starts a pass's thread, and retries while the process is at its thread limit. Returns None on shutdown."""
        future: Future[PassResult] = Future()

        def run() -> None:
            try:
                future.set_result(self._run_pass(attempt))
            except BaseException:
                logger.exception("%s: the pass failed", attempt.key)
                future.set_result(PassResult(SOON_SECONDS, failed=True))

        while not self._stopping:
            try:
                Thread(target=run, name=attempt.key, daemon=True).start()
            except (RuntimeError, MemoryError) as error:
                logger.warning(
                    "%s: waiting for a thread (%s). Raise the pod's PID limit.", attempt.key, error
                )
                await asyncio.sleep(_THREAD_RETRY_SECONDS)
            else:
                worker.wake.clear()
                worker.cause = Cause.ROUTINE
                worker.changed_meanwhile.clear()
                worker.attempt = attempt
                return asyncio.wrap_future(future)
        return None

    async def _head_start(self, done: asyncio.Future[PassResult], queue: Queue[_Worker]) -> None:
        """Waits until a pass ends, or until starting another beside it would get more done."""
        for _ in range(_MAX_HEAD_STARTS):
            seconds = _HEAD_START_SECONDS * (1 + queue.running / _CROWD)
            ended, cpu = queue.ended, time.process_time()
            await asyncio.wait([done], timeout=seconds)
            busy = time.process_time() - cpu > seconds * _BUSY_SHARE
            if done.done() or not (queue.waiting and busy and queue.ended > ended):
                return

    async def _report(self, attempt: RunningPass) -> None:
        """Writes the progress of a long pass. A failure is only logged, because the pass is still running."""
        try:
            if await asyncio.to_thread(attempt.report):
                self._last_movement = time.monotonic()
        except Exception as error:
            logger.warning("%s: progress was not reported: %s", attempt.key, error)
