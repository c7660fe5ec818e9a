"""`run`: the operator."""

import logging
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from triton_operator.cli import logs, options
from triton_operator.limits import Limits
from triton_operator.sandbox.confinement import SandboxMode, landlock_available

logger = logging.getLogger(__name__)

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class ExecutorKind(StrEnum):
    LOCAL = "local"
    JOB = "job"


def run(
    volume: options.VolumePath,
    repository_subpath: options.Subpath = "repository",
    namespace: Annotated[
        list[str] | None, typer.Option(help="A namespace to watch. Repeatable; none means all.")
    ] = None,
    triton_url: options.TritonUrls = None,
    triton_service: Annotated[
        str | None, typer.Option(metavar="NS/NAME", help="A Service whose endpoints are Triton replicas.")
    ] = None,
    triton_header: options.TritonHeader = None,
    triton_key_secret: Annotated[
        str | None,
        typer.Option(
            metavar="NS/NAME", help="A Secret to fill with a key, which Triton is to ask of the operator."
        ),
    ] = None,
    own_pod: Annotated[
        str | None, typer.Option(metavar="NS/NAME", help="This pod, whose status tells of a kill for memory.")
    ] = None,
    load_timeout: options.LoadTimeout = "10m",  # type: ignore[assignment]
    settle_time: options.SettleTime = "30s",  # type: ignore[assignment]
    sandbox: options.Sandboxing = SandboxMode.AUTO,
    health_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Serves /healthz, /readyz and /metrics.")
    ] = None,
    health_host: Annotated[str, typer.Option(help="The address of the health port.")] = "127.0.0.1",
    stall_time: options.StallTime = "3m",  # type: ignore[assignment]
    log_format: logs.LogFormat = logs.LogFormat.TEXT,
    log_level: logs.LogLevel = logs.LogLevel.INFO,
    executor: Annotated[
        ExecutorKind, typer.Option(help="Where models are pulled and inspected.")
    ] = ExecutorKind.LOCAL,
    job_template: Annotated[
        Path | None, typer.Option(help="The Job that --executor job starts from.")
    ] = None,
    max_jobs: Annotated[int, typer.Option(min=1, help="How many Jobs run at once.")] = 4,
    s3_endpoint: options.S3Endpoint = None,
    s3_region: options.S3Region = None,
    s3_ca_file: options.S3CaFile = None,
    s3_secret_dir: Annotated[
        Path | None,
        typer.Option(help="A mounted Secret to use as the operator's identity.", rich_help_panel="S3"),
    ] = None,
    allowed_endpoint: Annotated[
        list[str] | None,
        typer.Option(help="A glob of endpoints that resources may use.", rich_help_panel="S3"),
    ] = None,
    allowed_bucket: Annotated[
        list[str] | None, typer.Option(help="A glob of buckets that resources may use.", rich_help_panel="S3")
    ] = None,
    shared_identity: Annotated[
        bool, typer.Option(help="Whether a resource may use the operator's identity.", rich_help_panel="S3")
    ] = True,
    *,
    limits: Limits,
) -> None:
    """Run the operator, in a pod or with KUBECONFIG. Every flag is also a TRITON_OPERATOR_* variable."""
    import asyncio
    from contextlib import closing

    from triton_operator.controller import health
    from triton_operator.controller.containers import OwnContainer
    from triton_operator.controller.jobs.executor import JobExecutor
    from triton_operator.controller.jobs.template import JobTemplate
    from triton_operator.controller.kube import ApiError, Kube
    from triton_operator.controller.metrics import Metrics
    from triton_operator.controller.replicas import ReplicaMonitor
    from triton_operator.controller.repository_key import RepositoryKey
    from triton_operator.controller.service import FatalError, Service
    from triton_operator.errors import ModelError
    from triton_operator.prepare.deaths import Deaths
    from triton_operator.prepare.executor import LocalExecutor
    from triton_operator.reconcile.debounce import Debounce
    from triton_operator.reconcile.environment import Runtime
    from triton_operator.release import releases
    from triton_operator.repository.volume import Volume
    from triton_operator.sandbox.runner import Sandbox
    from triton_operator.serving.fleet import Fleet
    from triton_operator.sources.access import AccessPolicy
    from triton_operator.sources.fetch import downloaded_bytes
    from triton_operator.sources.stores.s3.access import check_policy

    logs.configure(log_format, log_level)
    namespaces = sorted({name for each in namespace or () for name in each.split(",") if name})
    for name in namespaces:
        if not options.NAMESPACE.fullmatch(name):
            options.fail(f"--namespace {name!r} is not a namespace's name.")
    references = {
        "triton-service": triton_service,
        "triton-key-secret": triton_key_secret,
        "own-pod": own_pod,
    }
    for flag, reference in references.items():
        if reference and not re.fullmatch(f"{options.NAMESPACE.pattern}/[a-z0-9][-.a-z0-9]*", reference):
            options.fail(f"--{flag} {reference!r} must be NAMESPACE/NAME.")
    if stall_time < 1:
        options.fail("--stall-time must be at least 1s.")
    if (executor is ExecutorKind.JOB) != (job_template is not None):
        options.fail("--executor job and --job-template go together.")
    if len(namespaces) != 1:
        if sandbox is SandboxMode.OFF:
            options.fail(
                "--sandbox=off needs exactly one --namespace: a model could read other tenants' Secrets."
            )
        sandbox = SandboxMode.REQUIRED

    policy = AccessPolicy(
        s3_endpoint,
        s3_region,
        s3_ca_file,
        s3_secret_dir,
        tuple(allowed_endpoint or ()),
        tuple(allowed_bucket or ()),
        shared_identity,
    )
    try:
        check_policy(policy)
    except ModelError as error:
        options.fail(f"The --s3-* flags or the AWS_* variables are wrong. {error}")
    try:
        shared = Volume(volume, repository_subpath)
        own_namespace = (
            _OWN_NAMESPACE.read_text().strip() if _OWN_NAMESPACE.exists() else [*namespaces, "default"][0]
        )
        template = JobTemplate(job_template, shared.root, own_namespace) if job_template else None
        headers = options.headers(triton_header)
        fleet = Fleet(triton_url or (), load_timeout, headers) if triton_url or triton_service else None
        kube = Kube()
    except (ValueError, ApiError) as error:
        options.fail(error)

    itself = OwnContainer(kube, own_pod)
    setup = f"{releases()} {sandbox} {landlock_available()} {fleet is None} {template and template.digest}"
    setup += itself.memory_limit
    with closing(Sandbox(sandbox, limits)) as confinement:
        local = LocalExecutor(confinement, Deaths(setup, itself.killed))
        jobs = JobExecutor(kube, template, sandbox, max_jobs, local) if template else None
        runtime = Runtime(shared, jobs or local, policy, limits, fleet, Debounce(settle_time), setup)
        metrics = Metrics(shared.root, lambda: downloaded_bytes() + (jobs.downloaded_bytes if jobs else 0))
        monitor = ReplicaMonitor(fleet, kube, triton_url or (), triton_service, shared) if fleet else None
        key = RepositoryKey(kube, triton_key_secret, shared, fleet) if fleet and triton_key_secret else None
        service = Service(kube, runtime, namespaces, monitor, key, metrics, stall_time)
        try:
            if health_port:
                health.serve(service.health, metrics.registry, health_host, health_port)
        except OSError as error:
            options.fail(f"--health-port {health_port} cannot be opened on {health_host}: {error.strerror}.")
        try:
            asyncio.run(service.run())
        except FatalError as error:
            logger.error("%s", error)
            raise typer.Exit(1) from None
