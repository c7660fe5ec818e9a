"""`gateway`: OpenAI's and Cohere's APIs in front of Triton."""

from pathlib import Path
from typing import Annotated

import typer

from triton_operator.cli import options
from triton_operator.cli.service_flags import ServiceFlags


def gateway(
    triton_url: Annotated[
        list[str],
        typer.Option(
            metavar="URL",
            help="Triton's gRPC port, as HOST:8001 or http://HOST:8000?grpc=8001. Repeat it for each pool.",
        ),
    ],
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port for clients.")] = 8080,
    host: Annotated[
        list[str] | None, typer.Option(show_default="127.0.0.1", help="An address to listen on. Repeatable.")
    ] = None,
    api_key_file: Annotated[
        Path | None,
        typer.Option(help="The keys that clients may show, one a line. Unset, none is asked for."),
    ] = None,
    max_body_size: Annotated[
        int, typer.Option(parser=options.byte_size, metavar="SIZE", help="A larger request gets 413.")
    ] = "4MiB",  # type: ignore[assignment]
    max_in_flight: Annotated[int, typer.Option(min=1, help="A request beyond this many gets 429.")] = 256,
    drain_time: Annotated[
        float | None,
        typer.Option(
            parser=options.seconds,
            metavar="DURATION",
            help="How long to take new requests after SIGTERM, while a load balancer drops this gateway.",
        ),
    ] = None,
    *,
    process: ServiceFlags,
) -> None:
    """Serve OpenAI's embedding API and Cohere's rerank API from the text models in Triton."""
    import uvloop

    from triton_operator.gateway.client import TritonClient
    from triton_operator.gateway.keys import ApiKeys
    from triton_operator.gateway.server import Gateway, ServerSettings

    process.configure_logs()
    if max_body_size < 1:
        options.fail("--max-body-size must be at least 1 byte.")
    try:
        triton, keys = TritonClient(triton_url), ApiKeys(api_key_file) if api_key_file else None
    except ValueError as error:
        options.fail(error)
    server = Gateway(triton, keys, ServerSettings(max_body_size, max_in_flight, drain_time or 0))
    process.serve_health(server.health, server.metrics)
    hosts = host or ["127.0.0.1"]
    with options.opening("port", " and ".join(hosts), port):
        uvloop.run(server.run(hosts, port))
