"""Finds the models whose process has died.

The Python backend runs each model instance in a process of its own. When that process dies, Triton neither starts
another nor changes the model's state: the index goes on saying READY, and each request fails after a wait of one
second. So we watch the server's statistics for time spent on failed requests, and then send a request of our own to
learn the cause. A model whose requests do not fail is never sent anything.

No request can choose its instance. A dead instance takes one batch a second while the others take all the rest, so the
busier the model is, the more of our requests it takes to reach the dead instance.
"""

import json
import math
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from urllib.parse import quote

from triton_operator.inspection.exchanges import Packed
from triton_operator.triton.errors import Busy, Refused, Unreachable
from triton_operator.triton.inference import infer
from triton_operator.triton.loading import WHY_PROCESSES_DIE
from triton_operator.triton.replica import Replica, Usage

CHECK_SECONDS = 5.0
"""How often the operator and a mirror call `ProcessWatch.check`."""

_SUSPICIOUS_SECONDS = 0.9
_PROBE_TIMEOUT = 15.0
_ROUNDS, _ROUND_SECONDS = 8, 2.0
_MAX_REQUESTS_IN_ROUND, _MAX_IN_FLIGHT = 1000, 32
# A model that fails requests for another cause is probed this often at most, and for this share of the time at most.
_QUIET_SECONDS, _PROBED_SHARE = 30.0, 0.1
_MAX_PROBE_VALUES = 16_000_000
_INCIDENT_SECONDS = 3600.0

ModelVersion = tuple[str, int]


@dataclass
class _Watched:
    """What earlier checks have shown of one model's process."""

    usage: Usage
    """At the last check that was acted on."""
    dead: bool = False
    quiet_until: float = 0


class ProcessWatch:
    """Tracks the processes of the models on one server."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._lock = threading.Lock()
        self._watched: dict[ModelVersion, _Watched] = {}
        self._incidents: dict[str, tuple[float, str]] = {}

    def check(self) -> set[str]:
        """Reads the statistics, probes the suspects, and returns the models that are newly found dead."""
        died = set()
        with suppress(Unreachable, Refused):
            usages = self._replica.usage()
            with self._lock:
                self._watched = {key: self._watched.get(key) or _Watched(Usage()) for key in usages}
            for key, usage in usages.items():
                if self._has_died(key, self._watched[key], usage):
                    died.add(key[0])
        return died

    def dead_among(self, models: Collection[str]) -> list[ModelVersion]:
        with self._lock:
            return [key for key, each in self._watched.items() if each.dead and key[0] in models]

    def note_restart(self, key: ModelVersion, takes_seconds: float) -> None:
        """Marks a version as alive again. Its failures are ignored for as long as the restart may still take."""
        with self._lock:
            if watched := self._watched.get(key):
                watched.usage, watched.dead = Usage(), False
                watched.quiet_until = time.monotonic() + takes_seconds

    def incident(self, models: Collection[str]) -> str | None:
        """Returns a message about the latest death among these models, if it was in the last hour."""
        when, message = max(self._incidents.get(name, (-math.inf, "")) for name in models)
        return message if time.monotonic() - when < _INCIDENT_SECONDS else None

    def _has_died(self, key: ModelVersion, watched: _Watched, usage: Usage) -> bool:
        before = watched.usage
        if usage.failed_seconds < before.failed_seconds or usage.successes < before.successes:
            before = watched.usage = Usage()  # the version was loaded again, which resets its statistics
            watched.dead = False
        if watched.dead or time.monotonic() < watched.quiet_until:
            return False
        watched.usage = usage
        if usage.failed_seconds - before.failed_seconds < _SUSPICIOUS_SECONDS:
            return False
        started = time.monotonic()
        if not self._probe_shows_death(*key, usage):
            watched.quiet_until = started + max(_QUIET_SECONDS, (time.monotonic() - started) / _PROBED_SHARE)
            # If the model fails on zeros, the probe's own failures must not lead to another probe.
            watched.usage = self._replica.usage().get(key, usage)
            return False
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        message = (
            f"The process of version {key[1]} of {key[0]!r} was found dead at {now}. {WHY_PROCESSES_DIE}"
        )
        self._incidents[key[0]], watched.dead = (time.monotonic(), message), True
        return True

    def _probe_shows_death(self, model: str, version: int, usage: Usage) -> bool:
        """Sends rounds of zeros for as long as slow failures go on. Only a model with processes of its own gets any."""
        config = self._replica.config(model, version)
        if config.get("backend") != "python" and not config.get("runtime", "").endswith(".py"):
            return False
        streams = config.get("model_transaction_policy", {}).get("decoupled", False)
        send = partial(self._send, model, version, self._zeros(model, version), streams=streams)
        groups = config.get("instance_group", ())
        instances = sum(group.get("count", 1) * max(1, len(group.get("gpus", ()))) for group in groups)
        count = enough_when_idle = 4 * instances - 3
        for _ in range(_ROUNDS if instances > 1 else 1):
            before, errors = usage, _send_round(send, count)
            if any(isinstance(error, Refused) and error.process_died for error in errors):
                return True
            usage = self._replica.usage().get((model, version), before)
            successes, failures = usage.successes - before.successes, usage.failures - before.failures
            failed_seconds = usage.failed_seconds - before.failed_seconds
            if any(isinstance(error, Busy) for error in errors):
                # The probe may be queued behind requests that take a second each to fail, or the model is only slow.
                return failed_seconds > _PROBE_TIMEOUT / 2 and not successes
            if failed_seconds < _SUSPICIOUS_SECONDS or failures == len(errors):  # or only the zeros failed
                return False
            # One in this many of the clients' requests has failed slowly.
            one_in = (successes + failures - count) / max(1, min(failures, failed_seconds))
            count = max(enough_when_idle, min(math.ceil(one_in), _MAX_REQUESTS_IN_ROUND))
        return False

    def _send(self, model: str, version: int, request: list[Packed], *, streams: bool) -> None:
        if not streams:
            infer(self._replica, model, version, request, timeout=_PROBE_TIMEOUT)
            return
        # Over HTTP, a decoupled model can be reached only through this route.
        path = f"models/{quote(model)}/versions/{version}/generate_stream"
        body = json.dumps({each.name: list(each.values()) for each in request}).encode()
        self._replica.request("POST", path, body=body, timeout=_PROBE_TIMEOUT)

    def _zeros(self, model: str, version: int) -> list[Packed]:
        request = []
        for port in self._replica.tensors(model, version)[0]:
            shape = [max(1, size) for size in port.shape]
            count = min(math.prod(shape), _MAX_PROBE_VALUES)
            request.append(
                Packed.of(port.name, port.data_type, shape, ["" if port.data_type == "BYTES" else 0] * count)
            )
        return request


def _send_round(send: Callable[[], None], count: int) -> list[Refused | Busy]:
    """Spreads `count` requests over a round, and returns their errors. A death or a timeout ends the round early."""
    errors: list[Refused | Busy] = []
    over, started = threading.Event(), time.monotonic()

    def send_in_turn(turn: int) -> None:
        elapsed = time.monotonic() - started
        if (turn and elapsed > _ROUND_SECONDS) or over.wait(turn * _ROUND_SECONDS / count - elapsed):
            return
        try:
            send()
        except (Refused, Busy) as error:
            errors.append(error)
            if isinstance(error, Busy) or error.process_died:
                over.set()

    # At the pod's PID limit, the round is only shorter.
    with ThreadPoolExecutor(_MAX_IN_FLIGHT) as senders, suppress(RuntimeError):
        list(senders.map(send_in_turn, range(count)))
    return errors
