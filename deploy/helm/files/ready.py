"""The readiness probe of a Triton pod: it takes no traffic while it lacks a model that the pods in the Service serve.

It asks those pods itself. So a model that none of them serves holds no pod back, and nor does an operator that is
down, whose list of them only grows stale. It runs in Triton's image, and so needs only the standard library.

Usage: ready.py LIST PORT [HEADER], with POD_NAME, POD_IP and, as the header's value, REPOSITORY_KEY.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

_CALL_SECONDS = 3
_JUDGING_SECONDS = 10
_SILENCE_SECONDS = 60


class Refused(Exception):
    """The server is there, and answered with an error."""


class Probe:
    def __init__(self, list_file: str, port: str, header: str = "") -> None:
        ip = os.environ["POD_IP"]
        self._address = f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"
        self._name, self._list_file = os.environ["POD_NAME"], Path(list_file)
        self._headers = {header: os.environ["REPOSITORY_KEY"].strip()} if header else {}
        # /tmp outlives a restart of the container, but the time at which its first process started does not.
        started = Path("/proc/1/stat").read_text().rpartition(")")[2].split()[19]
        self._memory = Path(tempfile.gettempdir(), f"ready-{started}.json")
        self._last = _read(self._memory) or {"why": "Not judged yet", "heard": time.time()}

    def why_not_ready(self) -> str | None:
        try:
            self._call(self._address, "GET", "health/ready")
        except (OSError, HTTPException, Refused) as error:
            return f"Triton does not answer: {error}"
        # Judging reads the volume, which all pods share. If that hangs or fails, the last verdict stands.
        judge = threading.Thread(target=self._judge, daemon=True)
        judge.start()
        judge.join(_JUDGING_SECONDS)
        with suppress(OSError):
            self._memory.write_text(json.dumps(self._last))
        return self._last["why"]

    def _judge(self) -> None:
        try:
            index = self._call(self._address, "POST", "repository/index")
            self._last.update(why=self._compare(index), judged=True)
        except Refused:
            if not self._last.get("judged"):  # it may never be possible
                self._last["why"] = None
        except (OSError, HTTPException):
            pass

    def _compare(self, index: list[dict[str, Any]]) -> str | None:
        listed = _read(self._list_file)
        peers, failing = listed.get("serving", {}), listed.get("failing", {})
        mine = _served(index, failing.get(self._name, ()))
        unloadable = {row["name"] for row in index if row.get("reason", "unloaded") != "unloaded"}
        failed = {*unloadable, *failing.get(self._name, ())} - mine.keys()
        if self._name in peers and not failed:
            return None

        def served_by(peer: str) -> dict[str, int] | None:
            with suppress(OSError, HTTPException, Refused, ValueError):
                theirs = self._call(peers[peer].partition("://")[2], "POST", "repository/index")
                return _served(theirs, failing.get(peer, ()))
            return None

        with ThreadPoolExecutor(32) as pool:
            answers = list(pool.map(served_by, peers.keys() - {self._name}))
        others = [each for each in answers if each is not None]
        if self._name in peers:
            # Pods that started together were let in together. One gives way only to a pod that has all that it has,
            # so that one always stays, and only for a failure, since a rollout reaches one pod after another.
            lacking = {
                model for theirs in others if mine.keys() <= theirs.keys() for model in failed & theirs.keys()
            }
        else:
            lacking = {
                model for theirs in others for model, number in theirs.items() if mine.get(model, 0) < number
            }
            # A text model's hidden network may be on one pod for a trial, so only a failure counts.
            lacking = {model for model in lacking if model[0] != "." or model in failed}
        if lacking or len(others) == len(answers):
            self._last["heard"] = time.time()
            return (
                f"Other pods serve what this one does not: {', '.join(sorted(lacking))}" if lacking else None
            )
        # One slow answer must not let in a pod whose predecessor would then be stopped.
        incomplete = failed or any(row["name"] not in mine and row["name"][0] != "." for row in index)
        if incomplete and self._last["why"] and time.time() - self._last["heard"] < _SILENCE_SECONDS:
            return "This pod lacks a model, and a pod that may serve it does not answer"
        return None

    def _call(self, address: str, method: str, path: str) -> Any:
        with closing(HTTPConnection(address, timeout=_CALL_SECONDS)) as connection:
            connection.request(method, f"/v2/{path}", headers=self._headers)
            response = connection.getresponse()
            body = response.read()
        if response.status != 200:
            raise Refused(f"{path} answered {response.status} {body.decode(errors='replace')}")
        return json.loads(body or "null")


def _served(index: list[dict[str, Any]], failing: list[str]) -> dict[str, int]:
    """Gives each model's highest version that is ready, trials aside."""
    ready = (row for row in index if row.get("state") == "READY" and row["name"] not in failing)
    return dict(sorted((row["name"], int(row["version"])) for row in ready if row["name"][:7] != ".trial-"))


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return {}


if __name__ == "__main__":
    sys.exit(Probe(*sys.argv[1:]).why_not_ready())  # the kubelet puts the reason in the pod's Events
