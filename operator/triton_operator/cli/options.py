"""Flags that several commands share. Every command imports this module, so its own imports must be light."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from triton_operator.api import duration
from triton_operator.sandbox.confinement import SandboxMode

NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


def fail(message: object) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(1)


def seconds(text: str) -> float:
    try:
        return duration.seconds(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def byte_size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise typer.BadParameter(f"{text!r} is not a size; write one such as 500MB or 20GiB") from None


def headers(text: str | None) -> dict[str, str]:
    """Parses --triton-header. The error does not quote the flag's value, which is a secret."""
    if not text:
        return {}
    if not (match := re.fullmatch(r"\s*([\w.-]+)\s*=\s*([!-~](?:[ -~]*[!-~])?)\s*", text, re.ASCII)):
        fail("--triton-header must be NAME=VALUE, on one line and in ASCII.")
    return {match[1]: match[2]}


def pool_name(text: str) -> str:
    from triton_operator.api.spec import POOL_PATTERN

    if not re.fullmatch(POOL_PATTERN, text):
        fail(f"The pool's name {text!r} must be at most 20 lower-case letters, digits and hyphens.")
    return text


@contextmanager
def opening(flag: str, host: str, port: int) -> Iterator[None]:
    """Exits with an error that names the flag if the block cannot open its port."""
    try:
        yield
    except OSError as error:
        fail(f"--{flag} {port} cannot be opened on {host}: {error.strerror}.")


def _duration(text: str, envvar: str | None = None) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(
        parser=seconds, metavar="DURATION", help=text, envvar=envvar
    )
    return option


ManifestFiles = Annotated[
    list[Path],
    typer.Option("--file", "--filename", "-f", help="Manifests and their Secrets: a file, a folder or -."),
]
VolumePath = Annotated[Path, typer.Option("--volume", file_okay=False, help="The root of the shared volume.")]
Subpath = Annotated[str, typer.Option(help="Triton's model repository, below the volume.")]
TritonUrls = Annotated[
    list[str] | None,
    typer.Option(
        help="The HTTP address of a Triton replica. End it in ?grpc=PORT to load over gRPC. Repeatable."
    ),
]
TritonHeader = Annotated[
    str | None,
    typer.Option(
        metavar="NAME=VALUE",
        envvar="TRITON_OPERATOR_TRITON_HEADER",
        help="The header that Triton's --http-restricted-api and --grpc-restricted-protocol require.",
    ),
]
HealthPort = Annotated[
    int | None, typer.Option(min=0, max=65535, help="Serves /healthz, /readyz and /metrics.")
]
HealthHost = Annotated[str, typer.Option(help="The address of the health port.")]
LoadTimeout = Annotated[
    float, _duration("How long one load may take before the model is reported as LoadPending.")
]
SettleTime = Annotated[
    float,
    _duration(
        "How long a changed prefix must stay unchanged; at most spec.interval. A first pull, or one after an edit, "
        "waits at most 5s."
    ),
]
SyncSettleTime = Annotated[
    float,
    _duration(
        "How old a prefix's newest file must be before it is pulled; at most 5s.",
        envvar="TRITON_OPERATOR_SETTLE_TIME",
    ),
]
StallTime = Annotated[
    float, _duration("How long the watch or the scheduler may be stuck before /healthz fails.")
]
Sandboxing = Annotated[
    SandboxMode, typer.Option(help="Without Landlock, auto warns and required refuses to run a model.")
]
TrustedKeys = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        file_okay=False,
        metavar="DIR",
        envvar="TRITON_OPERATOR_TRUSTED_KEYS",
        help="A folder of public keys (*.pub). Every source must be signed by one of them.",
    ),
]

S3Endpoint = Annotated[str | None, typer.Option(help="The default endpoint.", rich_help_panel="S3")]
S3Region = Annotated[str | None, typer.Option(help="The default region.", rich_help_panel="S3")]
S3CaFile = Annotated[
    Path | None, typer.Option(exists=True, dir_okay=False, help="A private CA, as PEM.", rich_help_panel="S3")
]
