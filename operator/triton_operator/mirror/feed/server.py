"""Serves the calls in mirror/messages.py over HTTP, with a thread for each connection."""

import hmac
import os
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote
from weakref import WeakKeyDictionary

from blake3 import blake3
from pydantic import ValidationError

from triton_operator.api.spec import is_model_name
from triton_operator.errors import StallingError
from triton_operator.limits import MIB
from triton_operator.mirror import messages
from triton_operator.mirror.feed.mirrors import Mirrors
from triton_operator.mirror.feed.roster import Mirror, NameTaken
from triton_operator.repository.digest import FileEntry

_MAX_REPORT = 64 * MIB
# A listing costs about this much CPU time for each model, and all mirrors' together get a fifth of a core.
_SECONDS_PER_ITEM, _BUSY_SHARE = 2e-6, 0.2


class _Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class FeedServer(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, mirrors: Mirrors, token: Callable[[], str | None], host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.mirrors, self.token = mirrors, token
        self.tags: WeakKeyDictionary[Mirror, tuple[int, str]] = WeakKeyDictionary()
        """The tag of each mirror's listing, and the generation at which it had that."""
        super().__init__((host, port), _Handler)
        threading.Thread(target=self.serve_forever, name="feed", daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    server: FeedServer
    protocol_version = "HTTP/1.1"
    timeout = 60
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        """Each mirror calls every few seconds."""

    def do_GET(self) -> None:
        try:
            self._require_token()
            self._route()
        except (_Refusal, NameTaken) as refusal:
            self.close_connection = True  # a body may be unread
            self._answer(getattr(refusal, "status", 409), f"{refusal}\n".encode(), {"Connection": "close"})

    do_PUT = do_DELETE = do_GET

    def _require_token(self) -> None:
        try:
            token = self.server.token()
        except ValueError as error:
            raise _Refusal(503, f"The operator has no token. {error}") from None
        if not token:
            raise _Refusal(503, "The operator is starting.")
        if not hmac.compare_digest(
            self.headers.get("Authorization", "").encode(), f"Bearer {token}".encode()
        ):
            raise _Refusal(401, "The token is wrong. A mirror's --token-file must hold the operator's token.")

    def _route(self) -> None:
        mirrors = self.server.mirrors
        name, _, instance = self.headers.get(messages.CALLER, "").partition(" ")
        mirror = mirrors.roster.hear(name, instance)
        match self.command, *map(unquote, self.path.removeprefix("/v1/").split("/", 2)):
            case "PUT", "mirrors", name:
                mirrors.roster.note(name, self._report())
                self._answer(204)
            case "DELETE", "mirrors", _:
                if mirror:
                    mirrors.roster.forget(mirror, "it is stopping")
                self._answer(204)
            case "GET", "mirrors", _:
                if not mirror:
                    raise _Refusal(428, "This mirror is not known, and must report first.")
                self._send_listing(mirror)
            case "GET", "offers", model:
                self._send_message(self._offer(model), f"{model!r} is not published.")
            case "GET", "orders", model:
                standing = mirrors.standing(mirror, model) if mirror else None
                self._send_message(standing and standing.order, f"No order stands for {model!r}.")
            case "GET", "files", model, path:
                self._send_file(mirror, model, path)
            case _:
                raise _Refusal(
                    404, "The feed has no such path. It serves only the files of published models."
                )

    def _report(self) -> messages.Report:
        length = self.headers.get("Content-Length", "")
        if not re.fullmatch("[0-9]{1,10}", length) or int(length) > _MAX_REPORT:
            raise _Refusal(413, f"A report needs a Content-Length of at most {_MAX_REPORT}.")
        try:
            return messages.decode(messages.Report, self.rfile.read(int(length)))
        except ValidationError:
            raise _Refusal(400, "The report cannot be read. Give the mirror the operator's image.") from None

    def _offer(self, model: str) -> messages.Offer | None:
        try:
            return self.server.mirrors.catalog.offer(model) if is_model_name(model) else None
        except (StallingError, OSError) as error:
            raise _Refusal(500, f"The operator cannot read the record of {model!r}: {error}") from None

    def _send_message(self, message: object | None, absent: str) -> None:
        if message is None:
            raise _Refusal(404, absent)
        self._answer(200, messages.encode(message))

    def _send_listing(self, mirror: Mirror) -> None:
        mirrors, known = self.server.mirrors, self.headers.get("If-None-Match")
        deadline = time.monotonic() + messages.HEARTBEAT_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            generation = mirrors.roster.generation
            if self.server.tags.get(mirror) != (generation, known) and (listing := mirrors.listing(mirror)):
                body = messages.encode(listing)
                tag = blake3(body).hexdigest(16)
                self.server.tags[mirror] = generation, tag
                if tag != known:
                    return self._answer(200, body, {"ETag": tag})
                work = len(listing.offered) * len(mirrors.roster.mirrors()) * _SECONDS_PER_ITEM
                time.sleep(min(work / _BUSY_SHARE, left))
            mirrors.roster.await_change(generation, deadline - time.monotonic())
        if mirror not in self.server.tags:
            raise _Refusal(503, "The operator is starting.")
        return self._answer(304)

    def _send_file(self, mirror: Mirror | None, model: str, path: str) -> None:
        file, entry = self._open(mirror, model, path)
        with file:
            start, end, headers = 0, entry.size, {"ETag": f'"{entry.digest}"'}
            if span := re.fullmatch("bytes=([0-9]{1,18})-([0-9]{1,18})", self.headers.get("Range", "")):
                start, end = int(span[1]), int(span[2]) + 1
                if not start < end <= entry.size:
                    raise _Refusal(416, f"{path!r} has {entry.size} bytes.")
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{entry.size}"
            self._answer(206 if span else 200, headers=headers | {"Content-Length": str(end - start)})
            if start < end and self.connection.sendfile(file, start, end - start) < end - start:
                self.close_connection = True

    def _open(self, mirror: Mirror | None, model: str, path: str) -> tuple[BinaryIO, FileEntry]:
        """Opens a file that the record names, or the mirror's order. The path only looks it up."""
        if not is_model_name(model) or path.startswith("/") or ".." in path.split("/"):
            raise _Refusal(403, f"{f'{model}/{path}'[:300]!r} is outside the repository.")
        mirrors = self.server.mirrors
        store, digest = mirrors.volume.store(model), self.headers.get("If-Match", "").strip('"')
        places: list[tuple[FileEntry | None, Path]] = [
            (mirrors.catalog.files(model).get(path), store.live / path)
        ]
        if standing := mirror and mirrors.standing(mirror, model):
            folders = (store.staged / path, store.live / path)
            places += [(standing.files.get(path), standing.elsewhere.get(path, each)) for each in folders]
        root = mirrors.volume.root.resolve()
        for entry, place in places:
            if entry and digest in ("", entry.digest):
                with suppress(OSError):
                    if place.resolve() == root / place.relative_to(mirrors.volume.root):  # so no link
                        file = place.open("rb")
                        if os.fstat(file.fileno()).st_size == entry.size:
                            return file, entry
                        file.close()
        raise _Refusal(404, f"{path[:300]!r} is not a published file of {model!r}.")

    def _answer(self, status: int, body: bytes = b"", headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        for name, value in ({"Content-Length": str(len(body))} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
