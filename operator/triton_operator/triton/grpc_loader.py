"""Loads a model over gRPC. There Triton gives a load a thread of its own, and so no request waits for it."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from triton_operator.limits import MIB
from triton_operator.triton.errors import Down, Refused

logger = logging.getLogger(__name__)

_PROBE_SECONDS = 2.0
_RETRY_SECONDS = 60.0
_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    # A shared connection would remember that the server was down, and wait before it tried again.
    ("grpc.use_local_subchannel_pool", 1),
    # Finds a node that vanished during a load. Triton drops a client that pings more often than every 5 minutes.
    ("grpc.keepalive_time_ms", 360_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Triton's error comes as metadata, of which gRPC takes only 16 KiB by default.
    ("grpc.max_metadata_size", 16 * MIB),
    ("grpc.absolute_max_metadata_size", 16 * MIB),
)


class GrpcLoader:
    """Sends load commands to one server's gRPC port."""

    def __init__(self, address: str, headers: Mapping[str, str]) -> None:
        self._address, self._headers = address, headers
        self._closed_until = 0.0

    def load(self, model: str, config: str | None) -> bool:
        """Loads a model, and waits. Does nothing and returns False if the port is closed or restricted."""
        if time.monotonic() < self._closed_until:
            return False
        import grpc  # type: ignore[import-untyped]
        from tritonclient.grpc import service_pb2, service_pb2_grpc  # type: ignore[import-untyped]

        keys = [(f"triton-grpc-protocol-{name.lower()}", value) for name, value in self._headers.items()]
        with grpc.insecure_channel(self._address, _OPTIONS) as channel:
            server = service_pb2_grpc.GRPCInferenceServiceStub(channel)
            try:
                # Triton restricts the calls on its repository together. This one answers at once, with an error.
                server.RepositoryIndex(
                    service_pb2.RepositoryIndexRequest(repository_name="?"), _PROBE_SECONDS, metadata=keys
                )
            except grpc.RpcError as error:
                if error.code() is not grpc.StatusCode.UNIMPLEMENTED:
                    logger.warning(
                        "Loading over HTTP, since gRPC at %s says: %s", self._address, error.details()
                    )
                    self._closed_until = time.monotonic() + _RETRY_SECONDS
                    return False
            parameters: dict[str, Any] = {"config": {"string_param": config}} if config else {}
            try:
                server.RepositoryModelLoad(
                    service_pb2.RepositoryModelLoadRequest(model_name=model, parameters=parameters),
                    metadata=keys,
                )
            except grpc.RpcError as error:
                if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                    raise Down(f"The load at {self._address} broke off: {error.details()}") from None
                raise Refused(error.details() or "") from None
        return True
