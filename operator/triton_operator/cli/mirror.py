"""`mirror`: the sidecar of a Triton that has a volume of its own."""

import re
from pathlib import Path
from typing import Annotated

import typer

from triton_operator.cli import options
from triton_operator.cli.service_flags import ServiceFlags


def mirror(
    operator: Annotated[str, typer.Option(metavar="URL", help="The operator's --mirror-port.")],
    token_file: Annotated[Path, typer.Option(help="The token that the operator asks for.")],
    volume: Annotated[
        Path, typer.Option(file_okay=False, help="The replica's own volume, which holds Triton's repository.")
    ],
    triton_url: Annotated[
        str,
        typer.Option(
            help="The HTTP address of this replica's Triton. End it in ?grpc=PORT to load over gRPC."
        ),
    ],
    name: Annotated[
        str, typer.Option(help="What statuses call this replica. It must be unique among the mirrors.")
    ],
    pool: Annotated[str, typer.Option(help="The pool that this replica belongs to.")] = "default",
    volume_size: Annotated[
        int | None,
        typer.Option(
            parser=options.byte_size,
            metavar="SIZE",
            help="Refuses models that would grow the volume past this size, such as an emptyDir's limit of 20GiB.",
        ),
    ] = None,
    wait_for_models: Annotated[
        bool,
        typer.Option(help="Whether /readyz waits for the pool's models, or only for Triton to listen."),
    ] = True,
    repository_subpath: options.Subpath = "repository",
    triton_header: options.TritonHeader = None,
    load_timeout: options.LoadTimeout = "10m",  # type: ignore[assignment]
    *,
    process: ServiceFlags,
) -> None:
    """Keep one Triton's own volume equal to what the operator wants there, and load its models."""
    from triton_operator.cli.wiring import cancel_on_sigterm
    from triton_operator.errors import ModelError
    from triton_operator.mirror.sidecar.client import FeedClient
    from triton_operator.mirror.sidecar.passes import is_an_operators
    from triton_operator.mirror.sidecar.service import Sidecar
    from triton_operator.mirror.token import read_token
    from triton_operator.repository.files import limit_size
    from triton_operator.repository.volume import Volume, VolumeBusy
    from triton_operator.triton.fleet import Fleet

    process.configure_logs()
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,252}", name, re.ASCII):
        options.fail(f"--name {name!r} must be letters, digits and ._-, as a pod's name is.")
    try:
        read_token(token_file)
        feed, own = FeedClient(operator, token_file, name), Volume(volume, repository_subpath)
        fleet = Fleet([triton_url], load_timeout, options.headers(triton_header))
        own.open()
    except ModelError as error:
        options.fail(f"--operator is wrong. {error}")
    except (ValueError, VolumeBusy) as error:
        options.fail(error)
    except OSError as error:
        options.fail(own.explain(error))
    if is_an_operators(own):
        options.fail(
            f"{volume} is an operator's volume, whose models a mirror would remove. Give it one of its own."
        )
    if volume_size:
        limit_size(own.root, volume_size)
    health_address = (process.health_host, process.health_port) if process.health_port else None
    sidecar = Sidecar(
        feed, own, fleet, options.pool_name(pool), health_address, wait_for_models=wait_for_models
    )
    process.serve_health(sidecar.health, sidecar.metrics)
    sidecar.run(cancel_on_sigterm())
