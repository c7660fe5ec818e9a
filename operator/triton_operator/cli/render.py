"""`render`: the config that would be published."""

import tempfile
from contextlib import closing
from pathlib import Path

import typer

from triton_operator.cli import options
from triton_operator.cli.package_flags import PackageFlags
from triton_operator.cli.source_flags import SourceFlags
from triton_operator.cli.unrun_tests import warn_of_unrun_tests
from triton_operator.limits import Limits
from triton_operator.sandbox.confinement import SandboxMode


def render(
    files: options.ManifestFiles,
    sandbox: options.Sandboxing = SandboxMode.AUTO,
    *,
    sources: SourceFlags,
    packages: PackageFlags,
    limits: Limits,
) -> None:
    """Pull and check each model in a temporary folder, and print its config. The reasoning goes to stderr."""
    from triton_operator.api.spec import check_model_name
    from triton_operator.cancellation import Cancellation
    from triton_operator.cli.wiring import require_models
    from triton_operator.errors import ModelError
    from triton_operator.prepare.run import PrepareRequest, prepare
    from triton_operator.reconcile.observe import read_source
    from triton_operator.reconcile.standalone import FileControlPlane
    from triton_operator.reconcile.trust import read_trust
    from triton_operator.repository.volume import Volume
    from triton_operator.sandbox.runner import Sandbox

    manifests = require_models(files)
    policy = sources.policy
    refused = False
    with closing(Sandbox(sandbox, limits)) as confinement:
        for resource in manifests.models:
            owner = resource.metadata.owner
            with tempfile.TemporaryDirectory() as folder, closing(Volume(Path(folder))) as volume:
                try:
                    check_model_name(resource.model_name)
                    volume.open()
                    secrets = FileControlPlane(resource, manifests)
                    trust = read_trust(resource, policy, secrets)
                    source = read_source(
                        resource, policy, limits, secrets, Cancellation(), signed=bool(trust)
                    )
                    request = PrepareRequest(
                        volume.root,
                        volume.subpath,
                        resource.model_name,
                        resource.spec,
                        limits,
                        source.listing,
                        test_files=source.test_files,
                        python=packages.python,
                        trust=trust,
                    )
                    revision = prepare(
                        request,
                        source.access,
                        confinement,
                        lambda done, total: None,
                        Cancellation(),
                        packages.index,
                    ).revision
                except (ModelError, OSError) as caught:
                    error = volume.explain(caught) if isinstance(caught, OSError) else caught
                    typer.echo(f"{owner}: {error.reason}: {error}", err=True)
                    refused = True
                    continue
            for note in revision.notes:
                typer.echo(f"{owner}: {note}", err=True)
            if provided := revision.versions[revision.number].packages:
                typer.echo(f"{owner}: Packages: {', '.join(provided.pins)}", err=True)
            warn_of_unrun_tests(owner, revision.unrun_tests)
            if resource.spec.evaluation:
                typer.echo(
                    f"{owner}: warning: spec.evaluation did not run. `sync --triton-url` runs it.", err=True
                )
            if len(manifests.models) > 1:
                print(f"# {owner}")
            print(revision.config, end="")
    if refused:
        raise typer.Exit(1)
