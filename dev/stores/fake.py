"""A small HTTP server, on which the fakes are built."""

import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Self
from urllib.parse import parse_qsl

from dev.process import HOST, free_port


@dataclass(frozen=True)
class Asked:
    method: str
    path: str
    """Still percent-encoded."""
    query: dict[str, str]
    headers: Message
    body: bytes


@dataclass(frozen=True)
class Answer:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    sized: bool = True
    """Otherwise the end of the connection is the end of the body."""


def as_json(document: object, status: int = 200, **headers: str) -> Answer:
    return Answer(status, json.dumps(document).encode(), {"content-type": "application/json"} | headers)


def in_range(asked: Asked, content: bytes, headers: dict[str, str]) -> Answer:
    if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", asked.headers.get("range", ""))):
        return Answer(200, content, headers)
    start, last = int(span[1]), min(int(span[2]), len(content) - 1)
    if start > last:
        return Answer(416)
    return Answer(
        206, content[start : last + 1], headers | {"content-range": f"bytes {start}-{last}/{len(content)}"}
    )


class Fake:
    """A server on loopback. A subclass implements `answer`."""

    def __init__(self) -> None:
        self.requests: list[Asked] = []
        fake = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def handle(self) -> None:
                with suppress(ConnectionError):
                    super().handle()

            def do_GET(self) -> None:
                path, _, query = self.path.partition("?")
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                asked = Asked(self.command, path, dict(parse_qsl(query)), self.headers, body)
                fake.requests.append(asked)
                answer = fake.answer(asked)
                self.send_response_only(answer.status)
                framing = (
                    {"content-length": str(len(answer.body))} if answer.sized else {"connection": "close"}
                )
                for name, value in (answer.headers | framing).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(answer.body)

            do_POST = do_GET

        self._server = ThreadingHTTPServer((HOST, free_port()), Handler)
        self.endpoint = f"http://{HOST}:{self._server.server_port}"

    def answer(self, asked: Asked) -> Answer:
        raise NotImplementedError

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
