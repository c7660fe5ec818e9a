"""`triton-operator run`, `mirror` and `gateway` as child processes."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from dev.process import HOST, Process, answers, free_port

COMMAND = Path(sys.executable).with_name("triton-operator")
NO_SETTLING = {"TRITON_OPERATOR_SETTLE_TIME": "0s"}
"""The environment for `run` and `sync` when each upload has ended before its model is applied."""


def sync_command(volume: Path, triton: str) -> list[str | Path]:
    """Returns the command that publishes the manifests on its standard input, and has a Triton load them."""
    return [COMMAND, "sync", "-f", "-", "--volume", volume, "--triton-url", triton]


class _Running:
    def __init__(self, command: Sequence[str | Path], log: Path, env: Mapping[str, str]) -> None:
        port = free_port()
        self.url = f"http://{HOST}:{port}"
        self.process = Process([*command, f"--health-port={port}"], log, env)

    def start(self, probe: str = "readyz") -> Self:
        self.process.start().wait_until_ready(lambda: answers(f"{self.url}/{probe}"))
        return self

    def get(self, path: str) -> urllib3.BaseHTTPResponse:
        return urllib3.request("GET", f"{self.url}/{path}", retries=False, timeout=10)

    def metric(self, name: str, **labels: str) -> float:
        families = text_string_to_metric_families(self.get("metrics").data.decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        if not samples:
            raise KeyError(name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.process.stop()


class Operator(_Running):
    def __init__(
        self,
        kubeconfig: Path,
        volume: Path,
        log: Path,
        flags: Sequence[str] = (),
        *,
        env: Mapping[str, str] | None = None,
        command: Sequence[str | Path] = (COMMAND,),
    ) -> None:
        env = {
            "KUBECONFIG": str(kubeconfig),
            "AWS_EC2_METADATA_DISABLED": "true",
            **NO_SETTLING,
            **(env or {}),
        }
        super().__init__([*command, "run", f"--volume={volume}", *flags], log, env)


class Mirror(_Running):
    def __init__(
        self, feed: str, token_file: Path, volume: Path, triton: str, flags: Sequence[str] = ()
    ) -> None:
        """It is named after its volume."""
        arguments = (
            f"--operator={feed}",
            f"--token-file={token_file}",
            f"--volume={volume}",
            f"--triton-url={triton}",
        )
        command = [COMMAND, "mirror", *arguments, f"--name={volume.name}", *flags]
        super().__init__(command, volume.with_suffix(".log"), {})


class Gateway(_Running):
    def __init__(self, tritons: Sequence[str], log: Path, flags: Sequence[str] = ()) -> None:
        self.port = free_port()
        self.api = f"http://{HOST}:{self.port}"
        """Where clients send requests. `url` is the health port."""
        urls = [f"--triton-url={each}" for each in tritons]
        super().__init__([COMMAND, "gateway", *urls, f"--port={self.port}", *flags], log, {})
