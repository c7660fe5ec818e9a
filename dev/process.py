"""Child processes that never outlive their parent, ports for them, and waiting."""

import fcntl
import functools
import os
import random
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

T = TypeVar("T")

HOST = "127.0.0.1"
PORTS = range(20_000, 32_000)  # below the ephemeral range, so that no outgoing connection takes one

_unclaimed_ports = random.SystemRandom().sample(PORTS, len(PORTS))
_ports_lock = threading.Lock()


class Process:
    """A command whose output is appended to `log`. `env` is added to this process's environment."""

    def __init__(
        self, command: Sequence[str | Path], log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self.command = [str(word) for word in command]
        self.log = log
        self.env = dict(env or {})
        self._child: subprocess.Popen[bytes] | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None

    def start(self) -> Self:
        if self.alive:
            raise RuntimeError(f"{self.command[0]} is already running")
        self.kill()
        self.log.parent.mkdir(parents=True, exist_ok=True)
        # The watchdog leads the process group and kills it when its input closes, which the kernel
        # does for us even if we are killed.
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", "read _; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0
        )
        with self.log.open("ab") as log:
            self._child = subprocess.Popen(
                self.command,
                env=os.environ | self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._watchdog.pid,
            )
        return self

    def stop(self, timeout: float = 30) -> None:
        """As a kubelet does: SIGTERM, then SIGKILL for whatever is left."""
        if self._child:
            self._child.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(timeout)
        self.kill()

    def kill(self) -> None:
        """SIGKILL for the process and its group."""
        if self._child:
            self._child.kill()
            self._child.wait()
        if self._watchdog:
            self._watchdog.communicate()
            self._watchdog = None

    def wait_until_ready(self, ready: Callable[[], object], timeout: float = 120) -> None:
        """Fails at once, with the log, if the process exits first."""
        with suppress(TimeoutError):
            wait_until(lambda: not self.alive or ready(), timeout)
            if self.alive:
                return
        state = f"was not ready after {timeout} s" if self.alive else f"exited with {self.returncode}"
        self.kill()
        raise RuntimeError(f"{self.command[0]} {state}. {self.log} ends:\n{self.output()[-4000:]}")

    @property
    def alive(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def returncode(self) -> int | None:
        return self._child.poll() if self._child else None

    @property
    def pid(self) -> int:
        if self._child is None:
            raise RuntimeError(f"{self.command[0]} was never started")
        return self._child.pid

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()


def free_port() -> int:
    """A loopback port that no other caller, in any process, is given while this process lives."""
    with _ports_lock:
        while _unclaimed_ports:
            port = _unclaimed_ports.pop()
            with suppress(OSError), socket.socket() as probe:
                fcntl.lockf(_port_claims(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
                probe.bind((HOST, port))
                return port
    raise RuntimeError(f"no port is free in {PORTS}")


@functools.cache
def _port_claims() -> int:
    """A file in which a lock on byte N claims port N."""
    path = Path(tempfile.gettempdir(), f"triton-operator-ports-{os.getuid()}")
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def wait_until(predicate: Callable[[], T | None], timeout: float = 60, what: str = "") -> T:
    deadline = time.monotonic() + timeout
    pause = 0.01
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what or predicate}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.2)
    return value


def answers(url: str, ca_file: Path | None = None, headers: Mapping[str, str] | None = None) -> bool:
    """Whether a GET of `url` succeeds."""
    import urllib3

    with urllib3.PoolManager(ca_certs=ca_file and str(ca_file), retries=False, timeout=5) as http:
        try:
            return http.request("GET", url, headers=headers).status == 200
        except urllib3.exceptions.HTTPError:
            return False
