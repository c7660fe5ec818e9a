"""An index of the records, from which the feed answers: what is published, in which pools, and which orders are open.

It holds nothing that the records do not, and is rebuilt from them when the operator starts.
"""

import os
import threading
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from triton_operator.api.spec import DEFAULT_POOL
from triton_operator.errors import Reason, StallingError, TransientError
from triton_operator.mirror import messages
from triton_operator.mirror.messages import TEST_FILES, MirrorOrder, ModelSummary, Offer
from triton_operator.repository import candidates, files
from triton_operator.repository.record import Files, Record, Revision
from triton_operator.repository.store import ModelStore
from triton_operator.repository.volume import Volume

_CACHED_FILE_LISTS = 16


@dataclass(frozen=True, slots=True)
class _Published:
    """What the feed keeps in memory of one published model."""

    summary: ModelSummary
    pools: frozenset[str]
    members: tuple[str, ...]


@dataclass(frozen=True)
class Snapshot:
    """The catalog at one instant."""

    published: dict[str, tuple[ModelSummary, frozenset[str]]]
    """By model, its revision and the pools that must serve it."""
    orders: dict[str, dict[str, str]]
    """By model and then by mirror, the ID of the order."""


def offer_of(revision: Revision, *roots: Path) -> Offer:
    """Describes a revision for a mirror. Each of its top-level entries is looked for in the `roots`, in turn."""
    empty = []
    for name in revision.entries():
        root = next((root for root in roots if (root / name).exists()), roots[0])
        walk = os.walk(root / name)
        empty += [os.path.relpath(path, root) for path, folders, names in walk if not (folders or names)]
    return Offer(replace(revision, origins={}, marker=None, foreign=()), tuple(empty))


def trial_order_path(store: ModelStore, order_id: str) -> Path:
    """Returns the file in staging that has an order for a trial, whose requests are too large for the record."""
    return store.staging / f"order-{order_id}.json"


class Catalog:
    """Follows every write of a record on the operator's volume. It may be read from any thread."""

    def __init__(self, volume: Volume, default_pools: Collection[str], changed: Callable[[], None]) -> None:
        self._volume, self._changed = volume, changed
        self._default_pools = frozenset({DEFAULT_POOL, *default_pools})
        self._lock = threading.RLock()
        self._published: dict[str, _Published] = {}
        self._orders: dict[str, dict[str, str]] = {}
        self._pools: dict[str, frozenset[str]] | None = None
        self._published_files = lru_cache(_CACHED_FILE_LISTS)(self._read_published_files)
        self._order_files = lru_cache(_CACHED_FILE_LISTS)(self._read_order_files)
        self.volume_id = ""
        volume.on_record, volume.on_takeover = self._note, self._read_all

    def snapshot(self) -> Snapshot:
        with self._lock:
            pools = self._all_pools()
            return Snapshot(
                {name: (self._published[name].summary, pools[name]) for name in pools}, self._orders.copy()
            )

    def pools_for(self, model: str, named: Collection[str]) -> frozenset[str]:
        """Returns the pools that must serve a model: those that its spec names, and those of its ensembles."""
        with self._lock:
            parents = [self._all_pools().get(parent, ()) for parent in self._volume.ensembles_using(model)]
        return self.named_pools(named).union(*parents)

    def named_pools(self, named: Collection[str]) -> frozenset[str]:
        """Returns the pools that a value of spec.pools stands for."""
        return frozenset(named) or self._default_pools

    def require_members_in_pools(self, revision: Revision) -> None:
        for member in revision.members:
            entry = self._published.get(member)
            if entry and (lacking := self.named_pools(revision.pools) - entry.pools):
                raise TransientError(
                    Reason.DEPENDENCY_NOT_READY,
                    f"This model needs {member!r} in the pool {', '.join(sorted(lacking))}, and that is for "
                    f"{', '.join(sorted(entry.pools))}. An ensemble and its members must share a pool: change "
                    "spec.pools of either.",
                )

    def offer(self, model: str) -> Offer | None:
        revision = self._revision(model)
        return offer_of(revision, self._volume.store(model).live) if revision else None

    def order(self, model: str, mirror: str) -> MirrorOrder | None:
        """Returns what the record's candidate asks of a mirror."""
        store = self._volume.store(model)
        candidate = candidates.read(store)
        if not (candidate and (assignment := candidate.assignments.get(mirror))):
            return None
        if assignment.task == "trial":
            with suppress(FileNotFoundError):
                return messages.decode(MirrorOrder, trial_order_path(store, assignment.id).read_bytes())
            return None
        offer = offer_of(candidate.revision, store.staged, store.live)
        return MirrorOrder(assignment.id, assignment.task, offer, assignment.after_trial)

    def order_id(self, model: str, mirror: str) -> str | None:
        with self._lock:
            return self._orders.get(model, {}).get(mirror)

    def published_files(self, model: str) -> Files:
        """Returns the files that any mirror may read, by their PATH in the feed."""
        with self._lock:
            entry = self._published.get(model)
        return self._published_files(model, entry.summary) if entry else {}

    def order_files(self, model: str, mirror: str) -> Files:
        """Returns the further files that a mirror may read for its order."""
        order_id = self.order_id(model, mirror)
        return self._order_files(model, mirror, order_id) if order_id else {}

    def drop_vanished(self) -> None:
        """Stops offering each retained model whose directory was removed by hand."""
        for model, entry in self._published.copy().items():
            if entry.summary.retained and not self._volume.store(model).exists():
                self._note(model, self._volume.store(model).read())

    # The last argument of these two is only there to key the cache.
    def _read_published_files(self, model: str, summary: ModelSummary) -> Files:
        revision = self._revision(model)
        return _feed_paths(model, revision, {}) if revision else {}

    def _read_order_files(self, model: str, mirror: str, order_id: str) -> Files:
        order = self.order(model, mirror)
        return _feed_paths(model, order.offer.revision, order.test_files) if order else {}

    def _revision(self, model: str) -> Revision | None:
        store = self._volume.store(model)
        record = store.read() if model in self._published else None
        return (record and record.current) or store.retained()

    def _all_pools(self) -> dict[str, frozenset[str]]:
        """Returns each published model's pools, with those of an ensemble passed down to all models below it."""
        if self._pools is None:
            pools = {name: entry.pools for name, entry in self._published.items()}
            waiting = [name for name, entry in self._published.items() if entry.members]
            while waiting:
                parent = waiting.pop()
                for member in self._published[parent].members:
                    if member in pools and not pools[parent] <= pools[member]:
                        pools[member] |= pools[parent]
                        waiting.append(member)
            self._pools = pools
        return self._pools

    def _describe(self, model: str, record: Record | None) -> _Published | None:
        current = record.current if record else None
        revision = current or self._volume.store(model).retained()
        if not (revision and revision.versions):
            return None
        summary = ModelSummary(
            revision.identity,
            (*revision.members, *revision.callees),
            retained=not current,
            settings=messages.settings_digest(revision),
            requested_at=record.requested_at if record else None,
        )
        return _Published(summary, self.named_pools(revision.pools), revision.members)

    def _note(self, model: str, record: Record | None) -> None:
        entry, orders = self._describe(model, record), _orders_in(record)
        # Both change at once, so that a canary sees its order end only as its revision is published.
        with self._lock:
            if (entry, orders) == (self._published.get(model), self._orders.get(model, {})):
                return
            if entry:
                self._published[model] = entry
            else:
                self._published.pop(model, None)
            if orders:
                self._orders[model] = orders
            else:
                self._orders.pop(model, None)
            self._pools = None
        self._changed()

    def _read_all(self) -> None:
        published, orders = {}, {}
        for model in {*self._volume.recorded_models(), *os.listdir(self._volume.root / self._volume.subpath)}:
            # Mirrors keep a model whose record cannot be read for as long as it has a resource.
            with suppress(StallingError, OSError):
                record = self._volume.store(model).read()
                if entry := self._describe(model, record):
                    published[model] = entry
                if open_orders := _orders_in(record):
                    orders[model] = open_orders
        path = self._volume.state / "volume-id"
        with suppress(OSError):  # a full volume must still open
            if not path.exists():
                files.write_atomically(path, uuid.uuid4().hex)
        with self._lock:
            self._published, self._orders, self._pools = published, orders, None
            self.volume_id = path.read_text(encoding="utf-8") if path.exists() else uuid.uuid4().hex
        self._changed()


def _orders_in(record: Record | None) -> dict[str, str]:
    assignments = record.candidate.assignments if record and record.candidate else {}
    return {mirror: assignment.id for mirror, assignment in assignments.items()}


def _feed_paths(model: str, revision: Revision, trial_files: Files) -> Files:
    tests = messages.copies_for_tests(model, revision) | trial_files
    paths = {path: entry for entries in revision.entries().values() for path, entry in entries.items()}
    return paths | {f"{TEST_FILES}/{name}": entry for name, entry in tests.items()}
