"""A place for one model in each kind of store, behind a proxy that can break its replies."""

import base64
import json
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from dev.proxy import Proxy
from dev.stores import registry as registries
from dev.stores.azurite import ACCOUNT, Azurite
from dev.stores.gcs import Gcs
from dev.stores.hub import Hub
from dev.stores.web import WebServer
from tests.support.sources import clock, contents, tar_of
from triton_operator.api.secret import Secret
from triton_operator.api.spec import Source
from triton_operator.cancellation import Cancellation
from triton_operator.limits import Limits
from triton_operator.sources.access import AccessPolicy
from triton_operator.sources.fetch import fetch
from triton_operator.sources.http import client
from triton_operator.sources.listing import list_source
from triton_operator.sources.registry import resolve_access

__all__ = ["azurite", "clock", "registry", "shelves"]

KINDS = ["s3", "hf", "https", "oci artifact", "oci image", "gs", "az"]


@dataclass
class Shelf:
    uri: str
    put: Callable
    secret: dict
    wrong_secret: dict
    proxy: Proxy
    server: object
    endpoint: str | None = None
    folder: object = None

    def source(self, **fields):
        return {"uri": self.uri, "endpoint": self.endpoint, "secretRef": {"name": "s3"}} | fields

    def listing(self, policy=AccessPolicy(), **fields):  # noqa: B008
        source = Source.model_validate(self.source(**fields))
        access = resolve_access(source, self.secret and Secret("login", self.secret, {}), policy)
        return source, access, list_source(source, access, Limits(), Cancellation())

    def pull(self, **options):
        quietly = {"local": (), "limits": Limits(), "progress": lambda *_: None, "cancel": Cancellation()}
        return contents(fetch(*self.listing(**options), self.folder / uuid.uuid4().hex, **quietly))


def each_file(put, prefix="m/"):
    return lambda files: [put(prefix + name, content) for name, content in files.items()]


def pull_secret(host, password):
    login = base64.b64encode(f"{registries.USER}:{password}".encode()).decode()
    return {
        ".dockerconfigjson": json.dumps({"auths": {"other.test": {}, f"https://{host}/v1/": {"auth": login}}})
    }


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    with Azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    if not registries.program():
        pytest.skip("docker-registry is not installed, and there is no apt")
    with registries.Registry(tmp_path_factory.mktemp("registry")) as server:
        yield server


@pytest.fixture
def shelves(request, tmp_path, monkeypatch):
    """Makes a Shelf of a kind."""
    monkeypatch.setattr(client, "TRANSFER_PAUSES", (0.001,) * len(client.TRANSFER_PAUSES))

    def make(kind):
        match kind:
            case "s3":
                minio, bucket = map(request.getfixturevalue, ("minio", "bucket"))
                proxy, keys = enter(Proxy(minio.endpoint)), minio.environment()
                wrong = keys | {"AWS_SECRET_ACCESS_KEY": "wrong"}
                return Shelf(
                    bucket.uri("m/"), each_file(bucket.put), keys, wrong, proxy, bucket, proxy.endpoint
                )
            case "hf":
                hub = enter(Hub())
                proxy = enter(Proxy(hub.endpoint))
                hub.token, hub.cdn = "hf_right", proxy.endpoint
                logins = [
                    {"HF_TOKEN": token, "HF_ENDPOINT": proxy.endpoint} for token in ("hf_right\n", "hf_wrong")
                ]
                return Shelf("hf://org/name", hub.commit, *logins, proxy, hub)
            case "https":
                web = enter(WebServer())
                proxy, web.authorization = enter(Proxy(web.endpoint)), "Bearer t0ken"
                put = lambda files: web.files.update({"/m.tar": tar_of(files)})  # noqa: E731
                return Shelf(
                    f"{proxy.endpoint}/m.tar?sig=signed", put, {"token": "t0ken"}, {"token": "no"}, proxy, web
                )
            case "gs":
                gcs = enter(Gcs())
                proxy = enter(Proxy(gcs.endpoint))
                logins = [{"key.json": gcs.account(known=known)} for known in (True, False)]
                return Shelf("gs://models/m", each_file(gcs.put), *logins, proxy, gcs, proxy.endpoint)
            case "az":
                server = request.getfixturevalue("azurite")
                proxy, container = enter(Proxy(server.endpoint)), server.create_container()
                put = each_file(lambda key, content: container.upload_blob(key, content, overwrite=True))
                logins = [{"AZURE_STORAGE_ACCESS_KEY": key} for key in (server.key, "d3Jvbmc=")]
                uri = f"az://{ACCOUNT}/{container.container_name}/m"
                return Shelf(uri, put, *logins, proxy, container, proxy.endpoint)
        server, name = request.getfixturevalue("registry"), f"models/{uuid.uuid4().hex}:prod"
        proxy = enter(Proxy(f"http://{server.address}"))
        host = proxy.endpoint.removeprefix("http://")

        def push(files):
            if kind == "oci artifact":
                return server.push_artifact(name, files)
            model = tar_of({f"models/{path}": content for path, content in files.items()})
            return server.push_image(name, [tar_of({"bin/sh": b"", "dev/null": (b"3", "")}), model])

        logins = [pull_secret(host, password) for password in (server.password, "wrong")]
        return Shelf(f"oci://{host}/{name}", push, *logins, proxy, server)

    def placed(kind):
        shelf = make(kind)
        shelf.folder = tmp_path
        return shelf

    with ExitStack() as stack:
        enter = stack.enter_context
        yield placed
