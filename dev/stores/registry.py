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
        subprocess.run(
            [*apt, "update"], capture_output=True
        )  # fails if any of this machine's other sources does
        run_quietly(["env", f"--chdir={folder}", *apt, "download", *packages])
        run_quietly(["dpkg", "--extract", str(next(folder.glob("*.deb"))), str(folder)])
        shutil.rmtree(folder / "lists")

    if installed := shutil.which("docker-registry"):
        return Path(installed)
    if not shutil.which("apt-get"):
        return None
    return tools.install_once("registry", ("docker-registry",), download) / "usr/bin/docker-registry"


class Registry(Fake):
    """The fake is only the token service. The registry itself is at `address`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.address, self.password = f"{HOST}:{free_port()}", secrets.token_hex(8)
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
        login = base64.b64encode(f"{USER}:{self.password}".encode()).decode()
        if asked.headers["authorization"] != f"Basic {login}":
            return Answer(401)
        name = asked.query.get("scope", "::").split(":")[1]
        access = [{"type": "repository", "name": name, "actions": ["pull", "push"]}]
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
        target = f"{self.address}/{name.partition(':')[0]}"

        def put(verb: str, kind: str, content: bytes, reference: str = "") -> dict[str, object]:
            digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
            (self._folder / "upload").write_bytes(content)
            self._oras(verb, "push", f"--media-type={kind}", reference or f"{target}@{digest}", "upload")
            return {"mediaType": kind, "digest": digest, "size": len(content)}

        def manifest(kind: str, reference: str = "", **fields: object) -> dict[str, object]:
            document = {"schemaVersion": 2, "mediaType": f"{_IMAGE}.{kind}.v1+json"} | fields
            return put("manifest", str(document["mediaType"]), json.dumps(document).encode(), reference)

        config = put("blob", f"{_IMAGE}.config.v1+json", b"{}")
        blobs = [
            put("blob", f"{_IMAGE}.layer.v1.tar+gzip", gzip.compress(each, 1, mtime=0)) for each in layers
        ]
        images = [
            manifest("manifest", config=config, layers=parts)
            | {"platform": {"os": os, "architecture": architecture}}
            for parts, os, architecture in (([config], "unknown", "unknown"), (blobs, "linux", "arm64"))
        ]
        manifest("index", f"{self.address}/{name}", manifests=images)

    def _oras(self, *args: str, cwd: str | None = None) -> None:
        login = (
            f"--username={USER}",
            f"--password={self.password}",
            f"--registry-config={self._folder / 'none'}",
        )
        run_quietly(
            [
                "env",
                f"--chdir={cwd or self._folder}",
                str(tools.binary("oras")),
                *args,
                "--plain-http",
                *login,
            ]
        )

    def __enter__(self) -> Self:
        self._process.start().wait_until_ready(lambda: "listening on" in self._process.output())
        return super().__enter__()

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        super().__exit__()
