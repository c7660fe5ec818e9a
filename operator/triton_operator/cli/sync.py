"""`sync`: one pass over each model, with no cluster."""

import json
import sys
import uuid
from contextlib import ExitStack, closing
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from triton_operator.cli import options
from triton_operator.cli.evaluation_table import table_of
from triton_operator.cli.package_flags import PackageFlags
from triton_operator.cli.source_flags import SourceFlags
from triton_operator.cli.unrun_tests import warn_of_unrun_tests
from triton_operator.limits import Limits
from triton_operator.sandbox.confinement import SandboxMode

if TYPE_CHECKING:
    from triton_operator.api.resource import TritonModel


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"


def sync(
    files: options.ManifestFiles,
    volume: options.VolumePath,
    repository_subpath: options.Subpath = "repository",
    triton_url: options.TritonUrls = None,
    triton_header: options.TritonHeader = None,
    output: Annotated[
        Output, typer.Option("--output", "-o", help="json prints the resources with their status.")
    ] = Output.TEXT,
    load_timeout: options.LoadTimeout = "10m",  # type: ignore[assignment]
    settle_time: options.SyncSettleTime = "5s",  # type: ignore[assignment]
    sandbox: options.Sandboxing = SandboxMode.AUTO,
    *,
    sources: SourceFlags,
    packages: PackageFlags,
    limits: Limits,
) -> None:
    """Publish the models in some manifests, once, with no cluster. Exits 0 only if all are Ready."""
    from triton_operator.cancellation import Cancelled
    from triton_operator.cli.wiring import cancel_on_sigterm, require_models
    from triton_operator.prepare.executor import LocalExecutor
    from triton_operator.reconcile.debounce import Debounce
    from triton_operator.reconcile.environment import Runtime
    from triton_operator.reconcile.standalone import sync_all
    from triton_operator.replicas.base import NoReplicas
    from triton_operator.replicas.direct import DirectReplicas
    from triton_operator.repository.volume import Volume, VolumeBusy
    from triton_operator.sandbox.runner import Sandbox
    from triton_operator.triton.fleet import Fleet

    manifests = require_models(files)
    with ExitStack() as stack:
        try:
            shared = stack.enter_context(closing(Volume(volume, repository_subpath)))
            fleet = Fleet(triton_url, load_timeout, options.headers(triton_header)) if triton_url else None
            runtime = Runtime(
                shared,
                LocalExecutor(
                    stack.enter_context(closing(Sandbox(sandbox, limits))), package_index=packages.index
                ),
                sources.policy,
                limits,
                DirectReplicas(shared, fleet) if fleet else NoReplicas(),
                Debounce(settle_time, watches=False),
                setup=uuid.uuid4().hex,  # whoever runs it again wants another try
                python=packages.python,
            )
        except ValueError as error:
            options.fail(error)
        listener = None
        if sys.stderr.isatty():
            from triton_operator.cli.progress import progress_bars

            listener = stack.enter_context(progress_bars())
        try:
            resources = sync_all(manifests, runtime, cancel_on_sigterm(), listener)
        except VolumeBusy as error:
            options.fail(f"{error} Stop it first, or apply the manifests to its cluster.")
        except Cancelled:
            options.fail("Interrupted. The same command resumes.")
        for resource in resources:
            _report(resource, output)
            if resource.status.holds("Ready") and not triton_url and resource.spec.tests_in_force:
                record = runtime.volume.store(resource.model_name).read()
                if record and record.current:
                    warn_of_unrun_tests(resource.metadata.owner, record.current.unrun_tests)

    if output is Output.JSON:
        print(json.dumps([resource.to_json() for resource in resources], indent=2))
    if not all(resource.status.holds("Ready") for resource in resources):
        raise typer.Exit(1)


def _report(resource: "TritonModel", output: Output) -> None:
    """Prints how a model fared. Problems go to stderr, whatever the output is."""
    owner, ready = resource.metadata.owner, resource.status.condition("Ready")
    assert ready
    if resource.status.evaluation and output is Output.TEXT:
        typer.echo(f"{owner}: {table_of(resource.status.evaluation)}")
    if ready.status != "True":
        typer.echo(f"{owner}: {ready.reason}: {ready.message}", err=True)
        return
    if output is Output.TEXT:
        typer.echo(f"{owner}: Ready: {ready.message}")
    if awaiting := resource.status.condition("AwaitingApproval"):
        typer.echo(f"{owner}: AwaitingApproval: {awaiting.message}", err=True)
    source = resource.status.condition("SourceAvailable")
    if source and source.status == "False":
        typer.echo(f"{owner}: warning: {source.reason}: {source.message}", err=True)
