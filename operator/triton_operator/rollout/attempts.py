"""Counts the servers that a change has killed, so that it is not retried for ever.

A load is written to the volume before Triton is asked, and struck off once the server has survived it. So the
count also holds when the operator dies with the server.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Self

from triton_operator.errors import Reason, StallingError, TransientError
from triton_operator.repository.cache import CacheFile
from triton_operator.repository.digest import hash_value
from triton_operator.repository.record import Revision
from triton_operator.repository.store import ModelStore
from triton_operator.triton.errors import Busy, Down, Unreachable
from triton_operator.triton.fleet import Fleet
from triton_operator.triton.replica import FolderNotSeen, Replica

_MAX_DEATHS = 2
_UNKNOWN = (
    "The model crashes it, hangs it or needs more memory than it has; the server's log from before the restart "
    "tells which"
)


class ServerDied(TransientError):
    """The server may have died for another cause, so the change gets one more try."""

    def __init__(self, url: str | None, killed: str | None) -> None:
        super().__init__(
            Reason.LOAD_PENDING,
            f"Triton at {url} stopped while it was loading or running this change. "
            f"{killed + '. ' if killed else ''}The change is tried once more when that server is back.",
        )


class KillsServer(StallingError):
    """The change is refused, because a server died twice while loading or running it."""

    @classmethod
    def at(cls, url: str | None, killed: str | None) -> Self:
        return cls(
            Reason.LOAD_FAILED,
            f"Triton stopped twice while it was loading or running this change, last at {url}. {killed or _UNKNOWN}.",
        )


@dataclass(frozen=True)
class _Stored:
    replica: str | None = None
    unfinished: list[str] = field(default_factory=list)
    """One entry for each time that a load was started and the server was not seen to survive it."""


def change_of(target: Revision) -> str:
    return hash_value([target.spec_digest, target.origin])


def suspect_of(store: ModelStore) -> str | None:
    """Returns the `change_of` a revision whose load may have killed a server, or None if the model has no such load."""
    stored = CacheFile(store.attempts, _Stored).read()
    return stored[0] if stored else None


class Attempts:
    """The loads of one change that a server has not been seen to survive, as the volume has them."""

    def __init__(self, store: ModelStore, target: Revision) -> None:
        self._store, self._file, self._change = store, CacheFile(store.attempts, _Stored), change_of(target)
        self._stored = self._file.get(self._change) or _Stored()

    @property
    def suspect(self) -> str | None:
        """The URL of the replica that the change may have killed. The next try goes to that replica again."""
        return self._stored.replica if self._stored.unfinished else None

    def require_recovery(self, fleet: Fleet) -> None:
        """Raises while the suspect replica is down, since the change must not go on to kill the others."""
        for replica in fleet.replicas:
            if replica.url == self.suspect and not _answers(replica):
                raise self._death(replica)

    @contextmanager
    def watching(self, load: str, replica: Replica, *, outlasts_call: bool = False) -> Iterator["_Attempt"]:
        """Surrounds a load and the requests that follow it, and turns a server's death into ServerDied or KillsServer.

        With `outlasts_call`, a load that times out stays counted, because a later pass will wait for the same load.
        """
        try:
            yield _Attempt(self, load, replica, alone=self.suspect is not None)
        except Down as error:
            if load not in self._stored.unfinished:
                raise
            if not _answers(replica):
                raise self._death(replica) from None
            raise Busy(str(error)) from None  # a proxy cut the call, or the server is back already
        except KillsServer:
            raise
        except Exception as error:
            if not outlasts_call or isinstance(error, StallingError | FolderNotSeen):
                self._survived(load)
            raise
        self._survived(load)

    def started(self, load: str, replica: Replica) -> None:
        if len(self._stored.unfinished) >= _MAX_DEATHS:
            raise KillsServer.at(self._stored.replica, replica.killed)
        self._write(replace(self._stored, replica=replica.url, unfinished=[*self._stored.unfinished, load]))

    def _survived(self, load: str) -> None:
        if load in self._stored.unfinished:
            self._write(
                replace(self._stored, unfinished=[each for each in self._stored.unfinished if each != load])
            )

    def _death(self, replica: Replica) -> ServerDied | KillsServer:
        kind = KillsServer.at if len(self._stored.unfinished) >= _MAX_DEATHS else ServerDied
        return kind(self._stored.replica, replica.killed)

    def _write(self, stored: _Stored) -> None:
        if stored.unfinished:
            self._store.with_room(lambda: self._file.put(self._change, stored))
        else:
            self._file.clear()
        self._stored = stored


@dataclass
class _Attempt:
    """One load on one replica, which counts as a death unless the server is seen to survive it."""

    attempts: Attempts
    load: str
    replica: Replica
    alone: bool
    _started: bool = False

    def start(self) -> None:
        if not self._started:  # a text model and its network are one attempt
            self.attempts.started(self.load, self.replica)
        self._started = True


def _answers(replica: Replica) -> bool:
    try:
        replica.takes_commands()
    except Unreachable:
        return False
    return True
