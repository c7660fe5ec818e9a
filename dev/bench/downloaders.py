"""The programs that the transfer benchmark compares, each as a whole process."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import venv
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from dev.minio import Minio
from dev.tools import STACK, binary

OURS = "triton-operator"
KSERVE = "kserve-storage"
KSERVE_VERSION = "0.21.0"
TOOLS = (OURS, "s5cmd", "rclone", KSERVE)


@dataclass(frozen=True)
class Sample:
    seconds: float
    cpu_seconds: float
    peak_mb: float


@dataclass(frozen=True)
class Job:
    minio: Minio
    endpoint: str
    uri: str
    """Of a prefix, with no closing slash."""
    target: Path
    far: bool = False
    """Each connection is slow, so the rivals get at least as many as the operator uses."""

    def clear(self) -> None:
        shutil.rmtree(self.target, ignore_errors=True)
        self.target.mkdir()
        os.sync()

    def run(self, tool: str, kill_when: Callable[[], bool] | None = None) -> Sample:
        """Until the bytes are durable: the other tools do not flush, so `sync` is part of their time."""
        command, peaks, done = self._command(tool), [0.0], threading.Event()

        def watch() -> None:
            while not done.wait(0.02):
                with suppress(OSError, IndexError):
                    peaks.append(peak_mb(child.pid))
                if kill_when and kill_when():
                    child.kill()

        with tempfile.TemporaryFile("w+") as log:
            before, started = os.times(), time.perf_counter()
            child = subprocess.Popen(command, env=self.environment(), stdout=log, stderr=log)
            threading.Thread(target=watch, daemon=True).start()
            code = child.wait()
            done.set()
            if tool != OURS:
                os.sync()
            seconds, after = time.perf_counter() - started, os.times()
            if code != (-9 if kill_when else 0):
                log.seek(0)
                raise RuntimeError(f"{tool} exited with {code}:\n{log.read()[-2000:]}")
        return Sample(seconds, sum(after[2:4]) - sum(before[2:4]), max(peaks))

    def pulled_bytes(self, tool: str) -> int:
        root = self.target / "repository" if tool == OURS else self.target
        return sum(path.stat().st_size for path in root.rglob("*.bin"))

    def written_bytes(self) -> int:
        """Of a download under way, whose file has holes."""
        return sum(path.stat().st_blocks * 512 for path in self.target.rglob("*.bin"))

    def _command(self, tool: str) -> list[str | Path]:
        if tool == "s5cmd":
            return [
                binary(tool),
                "--log=error",
                f"--endpoint-url={self.endpoint}",
                "cp",
                *(["--concurrency=16", "--part-size=16"] if self.far else []),
                f"{self.uri}/*",
                f"{self.target}/",
            ]
        if tool == "rclone":
            store = ["--s3-provider=Minio", "--s3-env-auth", f"--s3-endpoint={self.endpoint}"]
            # Its default of 4 would make it an easy rival on many files.
            width = ["--transfers=16"]
            if self.far:
                width = ["--transfers=64", "--multi-thread-streams=16", "--multi-thread-cutoff=64M"]
            return [
                binary(tool),
                "copy",
                *width,
                *store,
                self.uri.replace("s3://", ":s3:"),
                self.target,
            ]
        if tool == KSERVE:
            script = "import sys; from kserve_storage import Storage; Storage.download(*sys.argv[1:])"
            return [kserve_python(), "-c", script, f"{self.uri}/", self.target]
        file = self.target.with_name("model.json")
        file.write_text(json.dumps(manifest("bench", self.uri)))
        return [Path(sys.executable).with_name(OURS), "sync", "-f", file, "--volume", self.target]

    def environment(self) -> dict[str, str]:
        """Nothing of the developer's own cloud."""
        unset = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "RCLONE_CONFIG"), os.devnull)
        own = {"AWS_ENDPOINT_URL": self.endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
        return {"PATH": os.environ["PATH"]} | unset | self.minio.environment() | own


def manifest(name: str, uri: str) -> dict[str, object]:
    """Returns a resource whose prefix is pulled and published as it is, with no inspection."""
    spec = {"source": {"uri": f"{uri}/"}, "format": "other", "config": {"backend": "bench"}}
    resource = {"apiVersion": "triton-operator.dev/v1alpha1", "kind": "TritonModel"}
    return resource | {"metadata": {"name": name}, "spec": spec}


def peak_mb(pid: int) -> float:
    """Returns a live process's peak resident memory. Its ru_maxrss would start from its parent's size."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6


def kserve_python() -> Path:
    folder = STACK / f"{KSERVE}-{KSERVE_VERSION}"
    python, complete = folder / "bin" / "python", folder / ".complete"
    if not complete.exists():
        print(f"Installing {KSERVE} in {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", str(python), "install", "--quiet"]
        subprocess.run([*pip, f"{KSERVE}=={KSERVE_VERSION}"], check=True)
        complete.touch()
    return python
