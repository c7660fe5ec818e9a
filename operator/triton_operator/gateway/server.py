"""The HTTP server: the routes, the checks that admit a request, and a shutdown that fails no request."""

import asyncio
import logging
import signal
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cache

from aiohttp import hdrs, web
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from pydantic_core import to_json

from triton_operator.gateway import embeddings, rerank
from triton_operator.gateway.client import TritonClient
from triton_operator.gateway.errors import Rejection
from triton_operator.gateway.keys import ApiKeys
from triton_operator.gateway.pools import CONNECTION_SECONDS, Pool
from triton_operator.health import Health

logger = logging.getLogger(__name__)

_UPLOAD_SECONDS = 60
_STALL_SECONDS = 60
_HUNG_UP = 499  # as nginx counts a request whose client left
_ROUTES = "POST /v1/embeddings, POST /v1/rerank, POST /v2/rerank and GET /v1/models"
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


@dataclass(frozen=True)
class ServerSettings:
    """The limits on requests, and how long the server goes on taking requests after SIGTERM."""

    max_body_bytes: int
    max_in_flight: int
    drain_seconds: float


class Gateway:
    """Serves the routes until SIGTERM. A client that hangs up cancels its handler, and with it the call to Triton."""

    def __init__(self, triton: TritonClient, keys: ApiKeys | None, settings: ServerSettings) -> None:
        self._triton, self._keys, self._settings = triton, keys, settings
        self._in_flight = 0
        self._stopping = asyncio.Event()
        self.health = Health(_STALL_SECONDS)
        self._registry = registry = CollectorRegistry()
        requests = Counter(
            "triton_gateway_requests", "Requests that have ended.", ["route", "code"], registry=registry
        )
        seconds = Histogram(
            "triton_gateway_request_seconds", "The time to answer a request.", ["route"], registry=registry
        )
        self._requests, self._seconds = cache(requests.labels), cache(seconds.labels)
        in_flight = Gauge("triton_gateway_requests_in_flight", "Requests being answered.", registry=registry)
        in_flight.set_function(lambda: self._in_flight)

    def metrics(self) -> bytes:
        return generate_latest(self._registry)

    async def run(self, hosts: Sequence[str], port: int) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        await asyncio.gather(*(pool.refresh() for pool in self._triton.pools))
        runner = web.AppRunner(self._application(), handler_cancellation=True, access_log=None)
        await runner.setup()
        for host in dict.fromkeys(hosts):
            await web.TCPSite(runner, host, port, backlog=1024).start()
        async with asyncio.TaskGroup() as group:
            chores = [group.create_task(each) for each in (self._tend(), *map(_refresh, self._triton.pools))]
            self.health.not_ready = None
            logger.info("Serving %s on port %d", _ROUTES, port)
            await self._stopping.wait()
            await self._drain(runner)
            for chore in chores:
                chore.cancel()
        for pool in self._triton.pools:
            await pool.close()

    async def _drain(self, runner: web.AppRunner) -> None:
        """Serves on while the Service drops this pod, and then finishes the requests in flight.

        Each answer now closes its connection, so that the client's next request goes to another pod.
        """
        self.health.not_ready = "stopping"
        logger.info("Stopping in %g s", self._settings.drain_seconds)
        await asyncio.sleep(self._settings.drain_seconds)
        for site in runner.sites:
            await site.stop()
        while self._in_flight:  # aiohttp's own shutdown would stop reading a body that is still arriving
            await asyncio.sleep(0.05)
        await runner.cleanup()

    async def _tend(self) -> None:
        while True:
            self.health.beat()
            if self._keys:
                self._keys.reload()
            await asyncio.sleep(1)

    def _application(self) -> web.Application:
        triton = self._triton

        async def embed(request: web.Request) -> web.Response:
            return _json(await embeddings.embed(triton, await self._body_of(request)))

        async def rank(request: web.Request) -> web.Response:
            version = request.path.split("/")[1].removeprefix("v")
            return _json(await rerank.rerank(triton, version, await self._body_of(request)))

        async def models(request: web.Request) -> web.Response:
            return _json(await embeddings.list_models(triton))

        async def model(request: web.Request) -> web.Response:
            return _json(await embeddings.retrieve_model(triton, request.match_info["name"]))

        application = web.Application(
            middlewares=[self._handle], client_max_size=self._settings.max_body_bytes
        )
        application.add_routes(
            [
                web.post("/v1/embeddings", embed),
                web.post("/v1/rerank", rank),
                web.post("/v2/rerank", rank),
                web.get("/v1/models", models),
                web.get("/v1/models/{name}", model),
            ]
        )
        return application

    @web.middleware
    async def _handle(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Answers and counts a request. Every error gets the form of the API that the client speaks."""
        began, resource = time.perf_counter(), request.match_info.route.resource
        route = resource.canonical if resource else "other"
        try:
            self._admit(request)
            self._in_flight += 1
            try:
                response = await handler(request)
            finally:
                self._in_flight -= 1
            self._seconds(route).observe(time.perf_counter() - began)
        except asyncio.CancelledError:
            self._requests(route, _HUNG_UP).inc()
            raise
        except Exception as error:
            response = _error_response(request, error)
        self._requests(route, response.status).inc()
        if self._stopping.is_set():
            response.force_close()
        return response

    def _admit(self, request: web.Request) -> None:
        """Rejects a request by its headers, before any of its body is held."""
        if self._keys and not self._keys.accept(request.headers.get(hdrs.AUTHORIZATION, "")):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise Rejection(401, message, code="invalid_api_key")
        if (request.content_length or 0) > self._settings.max_body_bytes:
            raise self._too_large()
        if self._in_flight >= self._settings.max_in_flight:
            message = (
                f"The gateway has {self._in_flight} requests in flight, which is its --max-in-flight. "
                "Try again shortly."
            )
            raise Rejection(429, message, code="rate_limit_exceeded")

    async def _body_of(self, request: web.Request) -> bytes:
        try:
            async with asyncio.timeout(None if request.content.is_eof() else _UPLOAD_SECONDS):
                return await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise self._too_large() from None
        except web.RequestPayloadError:
            raise Rejection(
                400, "The body does not match its Content-Encoding or Transfer-Encoding."
            ) from None
        except TimeoutError:
            raise Rejection(408, f"The body did not arrive within {_UPLOAD_SECONDS} seconds.") from None

    def _too_large(self) -> Rejection:
        message = (
            f"The body is over {self._settings.max_body_bytes} bytes, which is the gateway's --max-body-size. "
            "Send fewer texts in each request."
        )
        return Rejection(413, message, code="request_too_large")


async def _refresh(pool: Pool) -> None:
    while True:
        await asyncio.sleep(CONNECTION_SECONDS)
        await pool.refresh()


def _error_response(request: web.Request, error: Exception) -> web.Response:
    headers = {}
    if isinstance(error, web.HTTPException):
        headers = {hdrs.ALLOW: error.headers[hdrs.ALLOW]} if hdrs.ALLOW in error.headers else {}
        error = Rejection(
            error.status, f"There is no {request.method} {request.path}. The routes are {_ROUTES}."
        )
    elif not isinstance(error, Rejection):
        logger.error("%s %r failed", request.method, request.path, exc_info=error)
        error = Rejection(500, "The gateway failed. Its log has the cause.")
    elif error.status >= 500:
        logger.warning("%s", error.message)
    response = _json(to_json(error.for_cohere() if request.path.endswith("/rerank") else error.for_openai()))
    response.set_status(error.status)
    response.headers.update(headers)
    response.headers.update(_ERROR_HEADERS.get(error.status, {}))
    return response


def _json(body: bytes) -> web.Response:
    return web.Response(body=body, content_type="application/json")
