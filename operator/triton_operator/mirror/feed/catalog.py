"""Keeps track of the published revisions, and of the pools that each is for."""

import os
import threading
import uuid
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from triton_operator.api.spec import DEFAULT_POOL
from triton_operator.api.tensors import ModelTest
from triton_operator.errors import Reason, StallingError, TransientError
from triton_operator.inspection.npz import AnyTest
from triton_operator.mirror.messages import Item, Offer
from triton_operator.repository import files
from triton_operator.repository.digest import hash_value
from triton_operator.repository.record import Files, Record, Revision
from triton_operator.repository.volume import Volume

_CACHED_FILE_LISTS = 16


@dataclass(frozen=True, slots=True)
class _Entry:
    item: Item
    pools: frozenset[str]
    members: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class _Tests:
    typed: tuple[ModelTest, ...] = ()
    checks: str = ""


def offer_of(revision: Revision, tests: Iterable[ModelTest], *roots: Path) -> Offer:
    """Describes a revision for a mirror. Each of its top-level entries is in the first root that has it."""
    empty = []
    for name in revision.entries():
        root = next((root for root in roots if (root / name).exists()), roots[0])
        walk = os.walk(root / name)
        empty += [os.path.relpath(path, root) for path, folders, names in walk if not (folders or names)]
    return Offer(replace(revision, origins={}, marker=None, foreign=()), tuple(empty), tuple(tests))


def files_of(revision: Revision) -> Files:
    return {path: entry for entries in revision.entries().values() for path, entry in entries.items()}


class Catalog:
    def __init__(self, volume: Volume, default_pools: Collection[str], changed: Callable[[], None]) -> None:
        self._volume, self._changed = volume, changed
        self._default_pools = frozenset({DEFAULT_POOL, *default_pools})
        self._lock = threading.RLock()
        self._entries: dict[str, _Entry] = {}
        self._pools: dict[str, frozenset[str]] | None = None
        self._tests: dict[str, dict[tuple[str, str], _Tests]] = {}
        self._files = lru_cache(_CACHED_FILE_LISTS)(self._read_files)
        self.volume_id = ""
        volume.on_record, volume.on_takeover = self._note, self._read_all

    def items(self) -> dict[str, tuple[Item, frozenset[str]]]:
        """Gives each published model, with the pools that must serve it."""
        with self._lock:
            return {name: (self._entries[name].item, pools) for name, pools in self._all_pools().items()}

    def pools_for(self, model: str, named: Collection[str]) -> frozenset[str]:
        """Adds to the pools that a spec names those in which a published ensemble still needs the model."""
        with self._lock:
            users = [self._all_pools().get(user, ()) for user in self._volume.ensembles_using(model)]
        return self.named_pools(named).union(*users)

    def named_pools(self, named: Collection[str]) -> frozenset[str]:
        return frozenset(named) or self._default_pools

    def require_members_in_pools(self, revision: Revision) -> None:
        for member in revision.members:
            entry = self._entries.get(member)
            if entry and (lacking := self.named_pools(revision.pools) - entry.pools):
                raise TransientError(
                    Reason.DEPENDENCY_NOT_READY,
                    f"This model needs {member!r} in the pool {', '.join(sorted(lacking))}, and that is for "
                    f"{', '.join(sorted(entry.pools))}. An ensemble and its members must share a pool: change "
                    "spec.pools of either.",
                )

    def note_tests(
        self, model: str, revision: Revision, tests: Iterable[AnyTest], requested_at: str | None
    ) -> None:
        """Remembers the typed tests that a mirror is to run when it loads this revision. The volume has none."""
        typed = tuple(test for test in tests if isinstance(test, ModelTest))
        noted = _Tests(typed, hash_value([repr(typed), requested_at])[:8] if typed or requested_at else "")
        with self._lock:
            known = dict(self._tests.get(model, {}))
            before = known.pop(key := (revision.identity, revision.spec_digest), _Tests())
            # The other is the published revision, or the change to it.
            self._tests[model] = dict([*known.items(), (key, noted)][-2:])
        if before != noted:
            self._note(model, self._volume.store(model).read())

    def _tests_of(self, model: str, revision: Revision) -> _Tests:
        return self._tests.get(model, {}).get((revision.identity, revision.spec_digest), _Tests())

    def offer(self, model: str) -> Offer | None:
        revision, live = self._revision(model), self._volume.store(model).live
        return offer_of(revision, self._tests_of(model, revision).typed, live) if revision else None

    def files(self, model: str) -> Files:
        entry = self._entries.get(model)
        return self._files(model, entry.item.identity) if entry else {}

    def drop_vanished(self) -> None:
        """Notices a retained model whose directory was removed by hand."""
        for model, entry in self._entries.copy().items():
            if entry.item.retained and not self._volume.store(model).exists():
                self._note(model, None)

    def _read_files(self, model: str, identity: str) -> Files:
        revision = self._revision(model)
        return files_of(revision) if revision else {}

    def _revision(self, model: str) -> Revision | None:
        store = self._volume.store(model)
        record = store.read() if model in self._entries else None
        return (record and record.current) or store.retained()

    def _all_pools(self) -> dict[str, frozenset[str]]:
        if self._pools is None:
            pools = {name: entry.pools for name, entry in self._entries.items()}
            waiting = [name for name, entry in self._entries.items() if entry.members]
            while waiting:
                user = waiting.pop()
                for member in self._entries[user].members:
                    if member in pools and not pools[user] <= pools[member]:
                        pools[member] |= pools[user]
                        waiting.append(member)
            self._pools = pools
        return self._pools

    def _entry(self, model: str, record: Record | None) -> _Entry | None:
        current = record.current if record else None
        revision = current or self._volume.store(model).retained()
        if not (revision and revision.versions):
            return None
        checks = self._tests_of(model, revision).checks
        item = Item(revision.identity, (*revision.members, *revision.callees), not current, checks)
        return _Entry(item, self.named_pools(revision.pools), revision.members)

    def _note(self, model: str, record: Record | None) -> None:
        entry = self._entry(model, record)
        with self._lock:
            if entry == self._entries.get(model):
                return
            if entry:
                self._entries[model] = entry
            else:
                del self._entries[model]
                self._tests.pop(model, None)
            self._pools = None
        self._changed()

    def _read_all(self) -> None:
        entries = {}
        for model in {*self._volume.recorded_models(), *os.listdir(self._volume.root / self._volume.subpath)}:
            with suppress(StallingError, OSError):  # its resource holds the model on the mirrors
                if entry := self._entry(model, self._volume.store(model).read()):
                    entries[model] = entry
        path = self._volume.state / "volume-id"
        with suppress(OSError):  # a full volume must still open
            if not path.exists():
                files.write_atomically(path, uuid.uuid4().hex)
        with self._lock:
            self._entries, self._pools = entries, None
            self.volume_id = path.read_text(encoding="utf-8") if path.exists() else uuid.uuid4().hex
        self._changed()
