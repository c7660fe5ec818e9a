"""Connections to the replicas behind one address.

A Kubernetes Service picks a pod for each connection, and gRPC would put every call on a single connection for good.
So a connection here carries one request at a time, and takes none once it is a few seconds old. Requests are then
spread over the pods, a new pod soon gets its share, and a pod that has left the Service gets no more.
"""

import asyncio
import logging
import socket
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import grpc  # type: ignore[import-untyped]
from tritonclient.grpc import service_pb2  # type: ignore[import-untyped]

from triton_operator.gateway.errors import Rejection
from triton_operator.gateway.models import ServedModel
from triton_operator.limits import MIB

logger = logging.getLogger(__name__)

CONNECTION_SECONDS = 5.0
"""Half the time for which the chart's Triton goes on serving after it has left its Service."""
_LOOKUP_SECONDS = 10.0
_HTTP_PORT, _GRPC_PORT = 8000, 8001
_SERVICE = "/inference.GRPCInferenceService"
_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.enable_channelz", 0),
    # Otherwise all channels to one address would share a connection.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.min_reconnect_backoff_ms", 2000),  # despite its name, the time that a connection may take to open
    # With these two, the kernel ends a connection whose data goes unacknowledged, as when a node has vanished.
    # Triton drops a client that pings more often than every 5 minutes.
    ("grpc.keepalive_time_ms", 360_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_metadata_size", MIB),  # Triton's error comes as metadata
    ("grpc.absolute_max_metadata_size", MIB),
)


class NotServed(Exception):
    """The replica has no such model."""


class NoConnection(Exception):
    """The replica did not say whether it has the model. No text has been sent to it."""


class Failed(Exception):
    """The replica got the texts and gave no answer, for a cause that it did not find in the texts."""


class Connection:
    """A connection to one replica, and what that replica has said of its models."""

    def __init__(self, target: str, authority: str) -> None:
        self.channel = grpc.aio.insecure_channel(target, (*_OPTIONS, ("grpc.default_authority", authority)))
        self.expires = time.monotonic() + CONNECTION_SECONDS
        self.models: dict[str, ServedModel] = {}
        self._infer = self._method("ModelInfer")

    async def describe(self, name: str) -> ServedModel:
        """Asks for a model's config, and remembers the result."""
        request = service_pb2.ModelConfigRequest(name=name)
        reply = await self._look_up("ModelConfig", request)
        self.models[name] = ServedModel.from_config(reply.config)
        return self.models[name]

    async def names(self) -> set[str]:
        """Lists the loaded models. Unlike the repository's index, the statistics need no key."""
        request = service_pb2.ModelStatisticsRequest()
        reply = await self._look_up("ModelStatistics", request)
        return {each.name for each in reply.model_stats}

    async def infer(self, request: Any) -> Any:
        """If the task that awaits this is cancelled, gRPC cancels the call in Triton too."""
        try:
            return await self._infer(request)
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.INVALID_ARGUMENT:
                raise Rejection(400, error.details()) from None
            raise (NotServed if _is_unknown_model(error) else Failed)(error.details()) from None

    async def _look_up(self, method: str, request: Any) -> Any:
        try:
            return await self._method(method)(request, timeout=_LOOKUP_SECONDS)
        except grpc.RpcError as error:
            raise (NotServed if _is_unknown_model(error) else NoConnection)(error.details()) from None

    def _method(self, name: str) -> Any:
        """Gives one method of Triton's API. The generated stub would build every method for each connection."""
        request, reply = (getattr(service_pb2, name + part) for part in ("Request", "Response"))
        return self.channel.unary_unary(f"{_SERVICE}/{name}", request.SerializeToString, reply.FromString)


def _is_unknown_model(error: Any) -> bool:
    # For a model that was unloaded, Triton's code is UNAVAILABLE, as it is for a server that is stopping.
    unloaded = error.code() is grpc.StatusCode.UNAVAILABLE and "unknown model" in (error.details() or "")
    return unloaded or error.code() is grpc.StatusCode.NOT_FOUND


class Pool:
    """The replicas behind one --triton-url: a Service, a name with several addresses, or a single server."""

    def __init__(self, url: str) -> None:
        self._host, self._port = grpc_address(url)
        self.name = f"[{self._host}]:{self._port}" if ":" in self._host else f"{self._host}:{self._port}"
        self.in_flight = 0
        self._addresses = deque[str]()
        self._idle = deque[Connection]()

    async def refresh(self) -> None:
        """Closes the expired connections, and looks the name up. If DNS fails, the last addresses stay in use."""
        await self._close_idle(before=time.monotonic())
        with suppress(OSError):
            found = await asyncio.get_running_loop().getaddrinfo(self._host, None, type=socket.SOCK_STREAM)
            # gRPC takes a list of addresses of one family only, so IPv4 addresses are written as IPv6 ones.
            hosts = {str(each[4][0]) for each in found}
            addresses = {f"[{'' if ':' in host else '::ffff:'}{host}]:{self._port}" for host in hosts}
            if addresses != set(self._addresses):
                self._addresses = deque(addresses)

    async def close(self) -> None:
        await self._close_idle(before=float("inf"))

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[Connection]:
        """Lends a connection. After a failure the others are closed too, since they may lead to the same replica."""
        connection = await self._take()
        self.in_flight += 1
        try:
            yield connection
        except NotServed:
            connection.expires = 0  # the next connection may reach a replica that has the model
            raise
        except (NoConnection, Failed) as error:
            logger.info("Triton at %s did not answer: %s", self.name, error)
            connection.expires = 0
            await self.close()
            raise
        finally:
            self.in_flight -= 1
            self._idle.append(connection)

    async def _take(self) -> Connection:
        while self._idle:
            connection = self._idle.popleft()
            if connection.expires > time.monotonic():
                return connection
            await connection.channel.close()
        if not self._addresses:
            raise NoConnection("its name has no address in DNS")
        self._addresses.rotate()  # gRPC connects to the first address that answers
        return Connection(f"ipv6:{','.join(self._addresses)}", self.name)

    async def _close_idle(self, before: float) -> None:
        expired = [each for each in self._idle if each.expires < before]
        self._idle = deque(each for each in self._idle if each.expires >= before)
        for connection in expired:
            await connection.channel.close()


def grpc_address(url: str) -> tuple[str, int]:
    """Gives the host and the port of Triton's gRPC API, from HOST:PORT or from the URL that other commands take."""
    address, _, stated = url.partition("?grpc=")
    with suppress(ValueError):
        parts = urlsplit(address if "://" in address else f"grpc://{address}")
        port = int(stated) if stated else _GRPC_PORT if parts.port in (None, _HTTP_PORT) else None
        if port is None and parts.scheme == "grpc":
            port = parts.port
        is_plain = parts.scheme in ("grpc", "http") and not (parts.path.strip("/") or parts.query)
        if is_plain and parts.hostname and port and 0 < port < 1 << 16:
            return parts.hostname.encode("idna").decode(), port
    raise ValueError(
        f"--triton-url {url!r} does not name Triton's gRPC port. Write HOST:8001, or http://HOST:8000?grpc=8001."
    )
