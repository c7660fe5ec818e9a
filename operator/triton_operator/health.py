"""Liveness, readiness and metrics over HTTP, from a thread that answers even when the event loop does not."""

import socket
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_PLAIN_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class Health:
    """The state that /healthz and /readyz report."""

    def __init__(self, stall_seconds: float) -> None:
        self._stall_seconds = stall_seconds
        self._heartbeat = time.monotonic()
        self.not_ready: str | None = "starting"
        self.delays: dict[str, Callable[[], float]] = {
            "event loop": lambda: time.monotonic() - self._heartbeat
        }
        """For each part of the process, a function that returns how many seconds that part has been stuck."""

    def beat(self) -> None:
        self._heartbeat = time.monotonic()

    def not_alive(self) -> str | None:
        for part, delay in list(self.delays.items()):
            if (seconds := delay()) > self._stall_seconds:
                return f"the {part} has been stuck for {seconds:.0f}s"
        return None


def serve(health: Health, metrics: Callable[[], bytes], host: str, port: int) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                self._answer(200, metrics())
            elif path in ("/healthz", "/readyz"):
                problem = health.not_alive() or (health.not_ready if path == "/readyz" else None)
                self._answer(503 if problem else 200, f"{problem or 'ok'}\n".encode())
            else:
                self._answer(404, b"try /healthz, /readyz or /metrics\n")

        def _answer(self, status: int, body: bytes) -> None:
            self.send_response(status)
            self.send_header("Content-Type", _PLAIN_TEXT)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Logs nothing, because probes come every few seconds."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    server = Server((host, port), Handler)
    threading.Thread(target=server.serve_forever, name="health", daemon=True).start()
    return server
