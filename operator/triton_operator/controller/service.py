"""The running operator: start-up, Kopf's watch, the background loops and shutdown."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from triton_operator.cancellation import Cancellation
from triton_operator.controller.claims import Claims, key_of
from triton_operator.controller.early_watch import EarlyWatch
from triton_operator.controller.generated_key import GeneratedKey
from triton_operator.controller.kube import ApiError, Json, Kube
from triton_operator.controller.metrics import Metrics
from triton_operator.controller.passes import Passes
from triton_operator.controller.replicas import ReplicaMonitor
from triton_operator.controller.resync import Resync
from triton_operator.controller.scheduler import Scheduler
from triton_operator.controller.watch import Watcher
from triton_operator.errors import ModelError
from triton_operator.health import Health
from triton_operator.mirror.feed.state import FeedState
from triton_operator.reconcile.environment import Runtime
from triton_operator.repository import candidates
from triton_operator.repository.volume import VolumeBusy
from triton_operator.triton import processes

logger = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_SWEEP_SECONDS = 300.0
_LEFTOVERS_SECONDS = 2.0
_KEY_SECONDS = 10.0
_MIRRORS_SECONDS = 0.25
_RESYNCS_PER_STALL = 6
_SHUTDOWN_SECONDS = 10.0


class FatalError(Exception):
    """The operator cannot go on, and exits with this message."""


class Service:
    """Starts the operator, feeds the scheduler from the watch and from the replicas, and runs the periodic chores."""

    def __init__(
        self,
        kube: Kube,
        runtime: Runtime,
        namespaces: Sequence[str],
        monitor: ReplicaMonitor | None,
        feed: FeedState | None,
        keys: Sequence[GeneratedKey],
        metrics: Metrics,
        stall_seconds: float,
    ) -> None:
        self._runtime, self._namespaces, self._monitor = runtime, namespaces, monitor
        self._feed, self._keys, self._stall_seconds = feed, keys, stall_seconds
        self._claims = Claims(namespaces)
        self._resync, self._early_watch = Resync(kube, namespaces), EarlyWatch(kube, namespaces)
        passes = Passes(kube, self._claims, runtime, metrics)
        self._scheduler, self._key_watch = Scheduler(passes.run), passes.key_watch
        self.health = Health(stall_seconds)
        self.health.delays |= {"watch": self._resync.stuck_for, "scheduler": self._scheduler.stuck_for}

    async def run(self) -> None:
        task = asyncio.current_task()
        assert task
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        loops = [asyncio.create_task(self._every(_TICK_SECONDS, self._beat))]
        try:
            await self._start()
            loops.append(
                asyncio.create_task(self._every(self._stall_seconds / _RESYNCS_PER_STALL, self._relist))
            )
            loops.append(
                asyncio.create_task(self._every(_SWEEP_SECONDS, lambda: asyncio.to_thread(self._sweep), 0))
            )
            loops.append(
                asyncio.create_task(
                    self._every(_LEFTOVERS_SECONDS, lambda: asyncio.to_thread(self._clear_leftovers))
                )
            )
            loops.append(asyncio.create_task(self._every(_KEY_SECONDS, self._keep_keys)))
            loops.append(asyncio.create_task(self._every(_KEY_SECONDS, self._follow_trusted_keys)))
            if self._monitor:
                loops.append(asyncio.create_task(self._every(_TICK_SECONDS, self._follow_replicas, 0)))
                loops.append(asyncio.create_task(self._every(processes.CHECK_SECONDS, self._watch_processes)))
            if self._feed:
                loops.append(asyncio.create_task(self._every(_MIRRORS_SECONDS, self._follow_mirrors, 0)))
            self.health.not_ready = None
            logger.info("Watching %s.", ", ".join(self._namespaces) or "all namespaces")
            await self._watch()
        except asyncio.CancelledError:
            logger.info("Shutting down.")
        finally:
            self.health.not_ready = "stopping"
            self._early_watch.stop()
            for loop in loops:
                loop.cancel()
            await self._scheduler.stop(_SHUTDOWN_SECONDS)

    async def _start(self) -> None:
        bodies = await self._connect_with_retries()
        for body in bodies:  # Every claim must be known before any pass settles one.
            self._claims.note(body)
        if self._feed:
            # A pass that ran before the mirrors have called would report that nothing is served.
            self._feed.mirrors.restore()
            self.health.not_ready = "waiting for the mirrors"
            while not self._feed.mirrors.complete:
                await asyncio.sleep(_MIRRORS_SECONDS)
        for body in bodies:
            self._scheduler.observe(body)
        loop = asyncio.get_running_loop()
        self._early_watch.start(bodies, lambda *event: loop.call_soon_threadsafe(self._on_change, *event))

    async def _connect(self) -> list[Json]:
        """Takes the volume, finds the replicas, and returns all resources."""
        try:
            await asyncio.to_thread(self._runtime.volume.open)
        except OSError as error:  # Each pass tries again, and tells its resource.
            logger.error("%s", self._runtime.volume.explain(error))
        if self._monitor:
            await asyncio.to_thread(self._monitor.discover)
            await asyncio.to_thread(self._monitor.write_probe_list, None)
        # New pods start once there is a key, and by then they must find their peers on the volume.
        await self._keep_keys()
        if self._monitor:
            await asyncio.to_thread(self._monitor.changed_models)
        await asyncio.to_thread(self._early_watch.mark)
        return await asyncio.to_thread(self._resync.list_all, metadata_only=False)

    async def _connect_with_retries(self) -> list[Json]:
        while True:
            try:
                return await self._connect()
            except (VolumeBusy, ApiError) as error:
                status = error.status if isinstance(error, ApiError) else None
                if status == 404:
                    raise FatalError(
                        "The TritonModel CRD is not installed. Run: triton-operator crd | kubectl apply -f -"
                    ) from None
                if status in (401, 403):
                    raise FatalError(f"{error}. Check the operator's credentials and RBAC.") from None
                if self.health.not_ready != str(error):
                    logger.warning("Waiting. %s", error)
                self.health.not_ready = str(error)
                await asyncio.sleep(_TICK_SECONDS)

    async def _watch(self) -> None:
        """Runs Kopf in a thread and a loop of its own, because it cancels every task in its loop when it stops."""
        loop = asyncio.get_running_loop()
        watcher = Watcher(
            self._namespaces, lambda body, deleted: loop.call_soon_threadsafe(self._on_event, body, deleted)
        )
        watcher.start()
        try:
            await self._keep_lock()
        finally:
            watcher.stop()

    async def _keep_lock(self) -> None:
        """Takes the volume's lock again whenever a wipe frees it. Fails if a waiting operator gets it first."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            try:
                # Each pass tells its resource of an OSError, and the scheduler logs a lack of threads.
                with suppress(OSError, RuntimeError):
                    await asyncio.to_thread(self._runtime.volume.open)
            except VolumeBusy as error:
                raise FatalError(f"This operator has lost the volume. {error}") from None

    def _on_event(self, body: Json, deleted: bool) -> None:
        self._resync.watched(body, deleted=deleted)
        self._early_watch.note_handled(body)
        self._on_change(body, deleted)

    def _on_change(self, body: Json, deleted: bool) -> None:
        if not deleted:
            self._claims.note(body)
        self._scheduler.observe(body, deleted=deleted)

    async def _beat(self) -> None:
        self.health.beat()

    async def _relist(self) -> None:
        bodies = await asyncio.to_thread(self._resync.list_all, metadata_only=True)
        self._resync.compare(bodies)
        for body in bodies:
            self._scheduler.observe(body)
        self._scheduler.wake(self._scheduler.keys() - {key_of(body) for body in bodies})

    async def _follow_replicas(self) -> None:
        assert self._monitor
        with suppress(ApiError):  # The replicas that are known still matter.
            await asyncio.to_thread(self._monitor.discover)
        self._wake(await asyncio.to_thread(self._monitor.changed_models))
        await asyncio.to_thread(self._monitor.write_probe_list, self._claims.is_claimed)

    async def _watch_processes(self) -> None:
        assert self._monitor
        self._wake(await asyncio.to_thread(self._monitor.find_dead_processes))

    async def _follow_mirrors(self) -> None:
        feed, shared = self._feed, self._monitor.served_models() if self._monitor else ()
        assert feed
        await asyncio.to_thread(feed.note_cluster, self._claims.models(), shared)
        self._wake(await asyncio.to_thread(feed.mirrors.changed_models))

    def _wake(self, models: set[str] | None) -> None:
        self._scheduler.wake(
            None if models is None else [key for model in models for key in self._claims.owners(model)]
        )

    async def _keep_keys(self) -> None:
        for key in self._keys:
            await asyncio.to_thread(key.ensure)

    async def _follow_trusted_keys(self) -> None:
        self._scheduler.wake(await asyncio.to_thread(self._key_watch.changed_resources))

    def _clear_leftovers(self) -> None:
        with suppress(OSError):  # Each pass tells its resource what is wrong with the volume.
            self._runtime.replicas.sweep(self._runtime.volume)

    def _sweep(self) -> None:
        """Reclaims what belongs to no resource any more, and files that were busy when they were deleted."""
        volume = self._runtime.volume
        volume.open()
        for model in volume.staged_models():
            if self._claims.owners(model):
                continue
            with suppress(ModelError), volume.exclusive(model, Cancellation()):
                store = volume.store(model)
                record = store.read()
                if not (record and record.rollout):
                    self._runtime.executor.release(store)
                    store.discard(store.staging)
                    candidates.drop(store)
        volume.empty_trash()

    async def _every(
        self, seconds: float, work: Callable[[], Awaitable[None]], first: float | None = None
    ) -> None:
        await asyncio.sleep(seconds if first is None else first)
        while True:
            try:
                await work()
            except (ApiError, OSError, VolumeBusy) as error:
                logger.warning("%s", error)
            except Exception:
                logger.exception("A background task failed")
            await asyncio.sleep(seconds)
