"""The flags of `run`, in groups. Each group refuses the combinations that cannot work."""

import re
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from triton_operator.cli import options
from triton_operator.cli.service_flags import ServiceFlags
from triton_operator.sandbox.confinement import SandboxMode


def _flag(panel: str, text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **settings)


def _require_reference(flag: str, *references: str | None) -> None:
    for reference in references:
        if reference and not re.fullmatch(f"{options.NAMESPACE.pattern}/[a-z0-9][-.a-z0-9]*", reference):
            options.fail(f"--{flag} {reference!r} must be NAMESPACE/NAME.")


@dataclass(frozen=True)
class VolumeFlags:
    """The operator's volume."""

    volume: options.VolumePath
    repository_subpath: options.Subpath = "repository"


@dataclass(frozen=True)
class ProcessFlags(ServiceFlags):
    """The operator's own process: its pod, its health port and its log."""

    own_pod: Annotated[
        str | None,
        typer.Option(metavar="NS/NAME", help="The operator's pod, whose status shows a kill for memory."),
    ] = None
    stall_time: options.StallTime = "3m"  # type: ignore[assignment]

    def __post_init__(self) -> None:
        _require_reference("own-pod", self.own_pod)
        if self.stall_time < 1:
            options.fail("--stall-time must be at least 1s.")


@dataclass(frozen=True)
class TritonFlags:
    """The Triton servers that read the operator's volume."""

    triton_url: options.TritonUrls = None
    triton_service: Annotated[
        str | None, typer.Option(metavar="NS/NAME", help="A Service whose endpoints are Triton replicas.")
    ] = None
    triton_header: options.TritonHeader = None
    triton_key_secret: Annotated[
        str | None,
        typer.Option(
            metavar="NS/NAME", help="A Secret in which to generate the key to Triton's repository API."
        ),
    ] = None
    load_timeout: options.LoadTimeout = "10m"  # type: ignore[assignment]

    def __post_init__(self) -> None:
        _require_reference("triton-service", self.triton_service)
        _require_reference("triton-key-secret", self.triton_key_secret)


@dataclass(frozen=True)
class MirrorFlags:
    """The feed, and the pools of replicas that have volumes of their own."""

    mirror_port: Annotated[
        int | None, _flag("Mirrors", "Serves the feed that mirrors follow.", min=1, max=65535)
    ] = None
    mirror_host: Annotated[str, _flag("Mirrors", "The address on which the feed listens.")] = "127.0.0.1"
    mirror_token_file: Annotated[Path | None, _flag("Mirrors", "The token that mirrors must send.")] = None
    mirror_token_secret: Annotated[
        str | None, _flag("Mirrors", "A Secret in which to generate that token instead.", metavar="NS/NAME")
    ] = None
    pool: Annotated[
        list[str] | None,
        _flag(
            "Mirrors",
            "A pool that exists even with no mirror, and where clients reach it. Repeatable.",
            metavar="NAME[=URL]",
        ),
    ] = None
    every_model_pool: Annotated[
        list[str] | None,
        _flag("Mirrors", "A pool that also serves the models that set no spec.pools. Repeatable."),
    ] = None

    def __post_init__(self) -> None:
        _require_reference("mirror-token-secret", self.mirror_token_secret)
        if bool(self.mirror_token_file) + bool(self.mirror_token_secret) != bool(self.mirror_port):
            options.fail("--mirror-port goes with --mirror-token-file, or else with --mirror-token-secret.")
        if (self.pool_urls or self.default_pools) and not self.mirror_port:
            options.fail("Pools need --mirror-port.")

    @property
    def pool_urls(self) -> dict[str, str | None]:
        pairs = (each.partition("=") for each in self.pool or ())
        return {options.pool_name(name): url or None for name, _, url in pairs}

    @property
    def default_pools(self) -> list[str]:
        return [options.pool_name(name) for name in self.every_model_pool or ()]


class ExecutorKind(StrEnum):
    LOCAL = "local"
    JOB = "job"


@dataclass(frozen=True)
class JobFlags:
    """Whether models are prepared in the operator's process or in Jobs."""

    executor: Annotated[ExecutorKind, _flag("Jobs", "Where models are pulled and inspected.")] = (
        ExecutorKind.LOCAL
    )
    job_template: Annotated[Path | None, _flag("Jobs", "The Job that --executor job starts from.")] = None
    max_jobs: Annotated[int, _flag("Jobs", "How many Jobs run at once.", min=1)] = 4

    def __post_init__(self) -> None:
        if (self.executor is ExecutorKind.JOB) != (self.job_template is not None):
            options.fail("--executor job and --job-template go together.")


@dataclass(frozen=True)
class S3Flags:
    """The defaults for s3:// sources."""

    s3_endpoint: options.S3Endpoint = None
    s3_region: options.S3Region = None
    s3_ca_file: options.S3CaFile = None
    s3_secret_dir: Annotated[
        Path | None, _flag("S3", "A mounted Secret to use as the operator's identity.")
    ] = None


_ONLY_WITH_ONE_NAMESPACE = "only with exactly one --namespace"


@dataclass(frozen=True)
class TenantFlags:
    """Whose resources the operator serves, and what those resources may do.

    Several namespaces may belong to teams that do not trust each other, so the defaults are stricter for them.
    """

    namespace: Annotated[
        list[str] | None, _flag("Tenants", "A namespace to watch. Repeatable; none means all.")
    ] = None
    sandbox: options.Sandboxing = SandboxMode.REQUIRED
    trusted_keys: options.TrustedKeys = None
    allowed_endpoint: Annotated[
        list[str] | None, _flag("Tenants", "A glob of endpoints that resources may use.")
    ] = None
    allowed_bucket: Annotated[
        list[str] | None, _flag("Tenants", "A glob of buckets that resources may use.")
    ] = None
    shared_identity: Annotated[
        bool | None,
        _flag(
            "Tenants",
            "Whether a resource may use the operator's identity.",
            show_default=_ONLY_WITH_ONE_NAMESPACE,
        ),
    ] = None
    own_secret: Annotated[
        list[str] | None,
        _flag("Tenants", "A Secret that is part of the operator's identity. Repeatable.", metavar="NS/NAME"),
    ] = None
    adopt_across_namespaces: Annotated[
        bool | None,
        _flag(
            "Tenants",
            "Whether a resource may take over a model that another namespace left on the volume.",
            show_default=_ONLY_WITH_ONE_NAMESPACE,
        ),
    ] = None

    def __post_init__(self) -> None:
        for name in self.namespaces:
            if not options.NAMESPACE.fullmatch(name):
                options.fail(f"--namespace {name!r} is not a namespace's name.")
        _require_reference("own-secret", *self.own_secret or ())
        if self.sandbox is SandboxMode.OFF and not self._one_namespace:
            options.fail(
                "--sandbox=off needs exactly one --namespace: a model could read other tenants' Secrets."
            )

    @property
    def namespaces(self) -> list[str]:
        """The watched namespaces. An empty list means all of them."""
        return sorted({name for each in self.namespace or () for name in each.split(",") if name})

    @property
    def sandbox_mode(self) -> SandboxMode:
        return self.sandbox if self._one_namespace else SandboxMode.REQUIRED

    @property
    def lends_identity(self) -> bool:
        return self._one_namespace if self.shared_identity is None else self.shared_identity

    @property
    def allows_foreign_adoption(self) -> bool:
        return self._one_namespace if self.adopt_across_namespaces is None else self.adopt_across_namespaces

    @property
    def _one_namespace(self) -> bool:
        return len(self.namespaces) == 1
