"""A real OCI registry, Debian's docker-registry, behind a token service as the public ones are."""

import base64
import gzip
import hashlib
import json
import secrets
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import jwt

from dev import certificates, tools
from dev.process import HOST, Process, free_port
from dev.progress import run_quietly
from dev.stores.fake import Answer, Asked, Fake, as_json

USER = "reader"
_IMAGE = "application/vnd.oci.image"


def program() -> Path | None:
    """Gives None where it is neither installed nor to be had from apt, which needs no root for this."""

    def download(folder: Path, packages: Sequence[str]) -> None:
        (folder / "lists/partial").mkdir(parents=True)
        apt = ["apt-get", f"-oDir::State::Lists={folder / 'lists'}", f"-oDir::Cache={folder}"]
        # The update fails if any of this machine's other sources does.
        subprocess.run([*apt, "update"], capture_output=True)
        run_quietly(["env", f"--chdir={folder}", *apt, "download", *packages])
        run_quietly(["dpkg", "--extract", str(next(folder.glob("*.deb"))), str(folder)])
        shutil.rmtree(folder / "lists")

    if installed := shutil.which("docker-registry"):
        return Path(installed)
    if not shutil.which("apt-get"):
        return None
    return tools.install_once("registry", ("docker-registry",), download) / "usr/bin/docker-registry"


def describe(media_type: str, content: bytes) -> dict[str, object]:
    digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
    return {"mediaType": media_type, "digest": digest, "size": len(content)}


class Registry(Fake):
    """The fake is only the token service. The registry itself is at `address`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.address, self.password = f"{HOST}:{free_port()}", secrets.token_hex(8)
        self.actions = {f"{USER}:{self.password}": ["pull", "push"]}
        """What each USER:PASSWORD may do."""
        self._folder, self._tls = folder, certificates.issue(folder / "certs")
        tokens = {
            "realm": self.endpoint,
            "service": "test",
            "issuer": "test",
            "rootcertbundle": str(self._tls.ca),
        }
        storage = {"filesystem": {"rootdirectory": str(folder / "data")}}
        config = {
            "version": 0.1,
            "storage": storage,
            "http": {"addr": self.address},
            "auth": {"token": tokens},
        }
        (folder / "config.json").write_text(json.dumps(config))
        self._process = Process([str(program()), "serve", folder / "config.json"], folder / "registry.log")

    def answer(self, asked: Asked) -> Answer:
        login = base64.b64decode(asked.headers.get("authorization", "").removeprefix("Basic ")).decode()
        if login not in self.actions:
            return Answer(401)
        name = asked.query.get("scope", "::").split(":")[1]
        access = [{"type": "repository", "name": name, "actions": self.actions[login]}]
        claims = {"iss": "test", "aud": "test", "exp": int(time.time()) + 300, "access": access}
        chain = ["".join(self._tls.certificate.read_text().splitlines()[1:-1])]
        return as_json({"token": jwt.encode(claims, self._tls.key.read_text(), "ES256", {"x5c": chain})})

    def push_artifact(self, name: str, files: dict[str, bytes]) -> None:
        """Pushes each top-level entry as a layer, as `oras push NAME *` does."""
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            for path, content in files.items():
                Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, path).write_bytes(content)
            self._oras(
                "push", f"{self.address}/{name}", *sorted({path.split("/")[0] for path in files}), cwd=folder
            )

    def push_image(self, name: str, layers: Sequence[bytes]) -> None:
        """Pushes tar files as an image, in an index beside an attestation as `docker buildx` does."""
        config = self.push_blob(name, f"{_IMAGE}.config.v1+json", b"{}")
        blobs = [
            self.push_blob(name, f"{_IMAGE}.layer.v1.tar+gzip", gzip.compress(each, 1, mtime=0))
            for each in layers
        ]
        images = [
            self.push_manifest(name.partition(":")[0], config=config, layers=parts)
            | {"platform": {"os": os, "architecture": architecture}}
            for parts, os, architecture in (([config], "unknown", "unknown"), (blobs, "linux", "arm64"))
        ]
        self.push_manifest(name, manifests=images)

    def push_layout(self, name: str, layout: Path) -> None:
        """Pushes the image with the tag `latest` from a folder in the OCI image layout."""
        self._oras("cp", "--from-oci-layout", f"{layout}:latest", f"{self.address}/{name}", flags="--to-")

    def push_blob(self, name: str, media_type: str, content: bytes) -> dict[str, object]:
        return self._push("blob", name.partition(":")[0], media_type, content)

    def push_manifest(self, name: str, **fields: object) -> dict[str, object]:
        """Pushes a manifest, or with `manifests` an index. It gets a tag only if `name` has one."""
        media_type = f"{_IMAGE}.{'index' if 'manifests' in fields else 'manifest'}.v1+json"
        document = {"schemaVersion": 2, "mediaType": media_type} | fields
        return self._push("manifest", name, media_type, json.dumps(document).encode())

    def _push(self, verb: str, name: str, media_type: str, content: bytes) -> dict[str, object]:
        descriptor = describe(media_type, content)
        (self._folder / "upload").write_bytes(content)
        reference = name if ":" in name else f"{name}@{descriptor['digest']}"
        self._oras(verb, "push", f"--media-type={media_type}", f"{self.address}/{reference}", "upload")
        return descriptor

    def _oras(self, *args: str, cwd: str | None = None, flags: str = "--") -> None:
        login = (
            f"{flags}username={USER}",
            f"{flags}password={self.password}",
            f"{flags}registry-config={self._folder / 'none'}",
        )
        run_quietly(
            [
                "env",
                f"--chdir={cwd or self._folder}",
                str(tools.binary("oras")),
                *args,
                f"{flags}plain-http",
                *login,
            ]
        )

    def __enter__(self) -> Self:
        self._process.start().wait_until_ready(lambda: "listening on" in self._process.output())
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        super().__exit__()
