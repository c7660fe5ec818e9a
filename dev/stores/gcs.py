"""A fake of Google Cloud Storage's JSON API and of its token service, for one bucket. Google makes no emulator."""

import base64
import gzip
import itertools
import json
import re
import secrets
from datetime import UTC, datetime
from urllib.parse import parse_qsl, unquote

import jwt
from awscrt.checksums import crc32c
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from dev.stores.fake import Answer, Asked, Fake, as_json, in_range

_PAGE = 2


class Gcs(Fake):
    def __init__(self) -> None:
        super().__init__()
        self._objects: dict[str, tuple[str, bytes]] = {}
        self._details: dict[str, dict[str, str]] = {}
        self._generations = itertools.count(1_700_000_000_000_000)
        self._key, self.token = _new_key(), secrets.token_hex(8)

    def account(self, *, known: bool = True) -> str:
        """Gives a service account's JSON key."""
        pem = (self._key if known else _new_key()).private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        fields = {"type": "service_account", "client_email": "reader@project.example.com"}
        return json.dumps(
            fields | {"private_key": pem.decode(), "token_uri": f"{self.endpoint}/token"}, indent=2
        )

    def put(self, key: str, content: bytes, encoding: str | None = None) -> None:
        self._objects[key] = (str(next(self._generations)), content)
        created = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        self._details[key] = {"timeCreated": created} | ({"contentEncoding": encoding} if encoding else {})

    def answer(self, asked: Asked) -> Answer:
        if asked.path == "/token":
            return self._grant(dict(parse_qsl(asked.body.decode()))["assertion"])
        if (key := unquote(asked.path.removeprefix("/models/"))) in self._objects:  # a public object's URL
            return self._media(asked, key)
        if asked.headers["authorization"] != f"Bearer {self.token}":
            return _error(401)
        if not (match := re.fullmatch(r"/storage/v1/b/models/o(?:/([^/]+))?", asked.path)):
            return _error(404)
        if not match[1]:
            return self._list(asked.query.get("prefix", ""), asked.query.get("pageToken", ""))
        key = unquote(match[1])
        generation, _ = self._objects.get(key, (None, b""))
        if not generation or asked.query.get("generation", generation) != generation:
            return _error(404)
        if asked.query.get("alt") == "media":
            return self._media(asked, key)
        return as_json(self._describe(key))

    def _media(self, asked: Asked, key: str) -> Answer:
        """An object that is stored with gzip is inflated, whole and with no length, unless the reader accepts gzip."""
        (generation, content), described = self._objects[key], self._describe(key)
        encoding = described.get("contentEncoding", "identity")
        headers = {
            "etag": f'"{generation}"',
            "x-goog-generation": generation,
            "x-goog-hash": f"crc32c={described['crc32c']}",
            "x-goog-stored-content-encoding": encoding,
            "x-goog-stored-content-length": described["size"],
        }
        if encoding != "gzip":
            return in_range(asked, content, headers)
        if "gzip" in asked.headers.get("accept-encoding", ""):
            return in_range(asked, content, headers | {"content-encoding": "gzip"})
        return Answer(200, gzip.decompress(content), headers | {"etag": f"W/{headers['etag']}"}, sized=False)

    def _grant(self, assertion: str) -> Answer:
        try:
            jwt.decode(assertion, self._key.public_key(), ["RS256"], options={"verify_aud": False})
        except jwt.InvalidTokenError:
            return as_json({"error": "invalid_grant"}, 400)
        return as_json({"access_token": self.token, "expires_in": 3600, "token_type": "Bearer"})

    def _list(self, prefix: str, after: str) -> Answer:
        keys = sorted(key for key in self._objects if key.startswith(prefix) and key > after)
        page: dict[str, object] = {"kind": "storage#objects"}
        if keys:  # an empty page has no items at all
            page["items"] = [self._describe(key) for key in keys[:_PAGE]]
        return as_json(page | ({"nextPageToken": keys[_PAGE - 1]} if len(keys) > _PAGE else {}))

    def _describe(self, key: str) -> dict[str, str]:
        """Numbers are strings, and the CRC is big-endian base64."""
        generation, content = self._objects[key]
        crc = base64.b64encode(crc32c(content).to_bytes(4)).decode()
        return {
            "name": key,
            "size": str(len(content)),
            "generation": generation,
            "crc32c": crc,
        } | self._details[key]


def _new_key() -> rsa.RSAPrivateKey:
    return rsa.generate_private_key(65537, 2048)


def _error(status: int) -> Answer:
    return as_json({"error": {"code": status}}, status)
