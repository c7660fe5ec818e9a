"""Microsoft's emulator of Azure Blob Storage."""

import base64
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from azure.storage.blob import BlobServiceClient, ContainerClient

from dev import tools
from dev.process import HOST, Process, free_port
from dev.progress import run_quietly

ACCOUNT = "account"
_PACKAGE = "azurite@3.35.0"


def program() -> list[Path]:
    def install(folder: Path, packages: Sequence[str]) -> None:
        path = f"PATH={node.parent}{os.pathsep}{os.environ['PATH']}"
        options = (
            "--ignore-scripts",
            "--no-audit",
            "--no-fund",
            "--no-update-notifier",
            f"--prefix={folder}",
        )
        run_quietly(["env", path, "npm", "install", *options, *packages])

    node = tools.binary("node")
    return [node, tools.install_once("azurite", (_PACKAGE,), install) / "node_modules/.bin/azurite-blob"]


class Azurite:
    def __init__(self, folder: Path) -> None:
        port, self.key = free_port(), base64.b64encode(secrets.token_bytes(64)).decode()
        self.endpoint = f"http://{HOST}:{port}"
        flags = ("--disableTelemetry", "--skipApiVersionCheck", "--inMemoryPersistence")
        self._process = Process(
            [*program(), f"--blobHost={HOST}", f"--blobPort={port}", *flags],
            folder / "azurite.log",
            {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{self.key}"},
        )

    def create_container(self) -> ContainerClient:
        login = {"account_name": ACCOUNT, "account_key": self.key}
        return BlobServiceClient(f"{self.endpoint}/{ACCOUNT}", login).create_container(
            f"c{secrets.token_hex(6)}"
        )

    def __enter__(self) -> Self:
        self._process.start().wait_until_ready(lambda: "successfully listens" in self._process.output())
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
