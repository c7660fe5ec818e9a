"""A real MinIO on loopback."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import boto3
from botocore.config import Config

from dev import certificates
from dev.process import HOST, Process, answers, free_port
from dev.tools import binary

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

REGION = "us-east-1"


@dataclass(frozen=True)
class Bucket:
    client: "S3Client"
    name: str

    def put(self, key: str, content: bytes | Path) -> None:
        if isinstance(content, Path):
            self.client.upload_file(str(content), self.name, key)
        else:
            self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def delete(self, key: str) -> None:
        self.client.delete_object(Bucket=self.name, Key=key)

    def uri(self, key: str = "") -> str:
        return f"s3://{self.name}/{key}"


def s3_client(endpoint: str, access_key: str, secret_key: str, ca_file: Path | None = None) -> "S3Client":
    return boto3.Session(access_key, secret_key, region_name=REGION).client(
        "s3",
        endpoint_url=endpoint,
        verify=str(ca_file) if ca_file else None,
        config=Config(s3={"addressing_style": "path"}, proxies={}),
    )


class Minio:
    def __init__(self, folder: Path, tls: bool = False) -> None:
        self.port = free_port()
        self.endpoint = f"{'https' if tls else 'http'}://{HOST}:{self.port}"
        self.access_key = f"key{secrets.token_hex(6)}"
        self.secret_key = secrets.token_hex(16)
        self.ca_file = certificates.issue(folder / "certs").ca if tls else None
        self._process = Process(
            [
                binary("minio"),
                "server",
                f"--address={HOST}:{self.port}",
                f"--certs-dir={folder / 'certs'}",
                folder / "data",
            ],
            folder / "minio.log",
            {
                "MINIO_ROOT_USER": self.access_key,
                "MINIO_ROOT_PASSWORD": self.secret_key,
                "MINIO_UPDATE": "off",
                "MINIO_BROWSER": "off",
            },
        )

    def start(self) -> Self:
        self._process.start()
        self._process.wait_until_ready(lambda: answers(f"{self.endpoint}/minio/health/cluster", self.ca_file))
        return self

    def stop(self) -> None:
        self._process.kill()

    def client(self) -> "S3Client":
        return s3_client(self.endpoint, self.access_key, self.secret_key, self.ca_file)

    def create_bucket(self, name: str) -> Bucket:
        client = self.client()
        client.create_bucket(Bucket=name)
        return Bucket(client, name)

    def environment(self) -> dict[str, str]:
        return {
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_DEFAULT_REGION": REGION,
        } | ({"AWS_CA_BUNDLE": str(self.ca_file)} if self.ca_file else {})

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()
