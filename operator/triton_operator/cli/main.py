"""The `triton-operator` command."""

import gc
import os
from pathlib import Path
from typing import Annotated

import typer

from triton_operator.cli.flag_groups import with_flag_groups
from triton_operator.cli.gateway import gateway
from triton_operator.cli.help import ListedFlags
from triton_operator.cli.importer import import_repository
from triton_operator.cli.logs import show_each_warning_once
from triton_operator.cli.mirror import mirror
from triton_operator.cli.options import fail
from triton_operator.cli.render import render
from triton_operator.cli.run import run
from triton_operator.cli.sync import sync
from triton_operator.cli.validate import validate

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
service = app.command(cls=ListedFlags, context_settings={"auto_envvar_prefix": "TRITON_OPERATOR"})
service(with_flag_groups(run))
service(with_flag_groups(mirror))
service(with_flag_groups(gateway))
app.command(cls=ListedFlags)(with_flag_groups(sync))
app.command(cls=ListedFlags)(with_flag_groups(render))
app.command()(with_flag_groups(validate, "max_files", "max_config_bytes"))
app.command("import")(with_flag_groups(import_repository, "max_files"))


def _print_version(asked: bool) -> None:
    if asked:
        from triton_operator.release import release

        print(f"triton-operator {release()}")
        raise typer.Exit


@app.callback()
def common_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Get models into NVIDIA Triton."""


@app.command()
def crd() -> None:
    """Print the TritonModel CRD."""
    from triton_operator.api.crd import render_crd

    print(render_crd(), end="")


@app.command(hidden=True)
def prepare(folder: Path, credentials: Path) -> None:
    """Prepare one model, as the command of a Job."""
    from triton_operator.cancellation import Cancelled
    from triton_operator.cli.wiring import cancel_on_sigterm
    from triton_operator.prepare.job.worker import carry_out

    try:
        report = carry_out(folder, credentials, cancel_on_sigterm())
    except Cancelled:
        fail("Interrupted.")
    if report.prepared is None:
        fail(f"{report.reason}: {report.message}")


@app.command(hidden=True)
def hand_over_replicas(namespace: str, deployments: list[str]) -> None:
    """Let an autoscaler or the chart take over the Deployments' number of replicas, as the command of a hook."""
    from triton_operator.controller.kube import ApiError, Kube
    from triton_operator.controller.replica_handover import disown_replicas

    try:
        kube = Kube()
        for deployment in deployments:
            disown_replicas(kube, namespace, deployment)
    except ApiError as error:
        fail(str(error))


def main() -> None:
    # Triton reads the files under another UID.
    os.umask(0o022)
    # The default collects hundreds of times during imports, which is a sixth of the start-up time.
    gc.set_threshold(50_000)
    show_each_warning_once()
    try:
        app()
    finally:
        gc.freeze()  # or the exit would wait for a last collection
