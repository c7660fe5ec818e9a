"""A real MLflow server on loopback, with its registry, its artifact proxy and its permissions."""

import os
import secrets
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self
from unittest import mock

from dev import ROOT, tools
from dev.process import HOST, Process, answers, free_port

READER = "reader"
# What the server needs beyond mlflow-skinny. They stay out of .venv, so that the operator cannot come to need them.
_PACKAGES = (
    "alembic==1.20.1",
    "blinker==1.9.0",
    "flask==3.1.3",
    "flask-cors==6.1.0",
    "flask-wtf==1.3.0",
    "itsdangerous==2.2.0",
    "mako==1.4.3",
    "sqlalchemy==2.1.10",
    "werkzeug==3.1.9",
    "wtforms==3.3.2",
)


class Mlflow:
    """The server. `token` and `password` belong to a user who may only read.

    Its proxy keeps artifacts in a folder, or at the URI `destination`. `env` is added to the server's environment.
    """

    def __init__(self, folder: Path, destination: str = "", env: Mapping[str, str] | None = None) -> None:
        port = free_port()
        self.endpoint = f"http://{HOST}:{port}"
        self.token, self.password, self._admin_token = (secrets.token_hex(12) for _ in range(3))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "auth.ini").write_text(
            "[mlflow]\ndefault_permission = READ\nadmin_username = admin\nauth_cache_ttl_seconds = 3600\n"
            f"database_uri = sqlite:///{folder}/auth.db\n"
            "authorization_function = dev.stores.mlflow_tokens:authenticate\n"
        )
        packages = tools.install_once("mlflow", _PACKAGES, lambda to, pins: tools.pip_install(to, *pins))
        # This is the worker that `mlflow server --app-name basic-auth` starts. That command would also import MLflow
        # itself, and start a runner of jobs.
        worker = ("-m", "uvicorn", "--factory", "mlflow.server.auth:create_app", "--timeout-keep-alive=600")
        self._process = Process(
            [sys.executable, *worker, f"--host={HOST}", f"--port={port}"],
            folder / "mlflow.log",
            {
                "PYTHONPATH": os.pathsep.join([str(packages), str(ROOT)]),
                "_MLFLOW_SGI_NAME": "uvicorn",
                "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{folder}/mlflow.db",
                "_MLFLOW_SERVER_REGISTRY_STORE": f"sqlite:///{folder}/mlflow.db",
                "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
                "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
                "_MLFLOW_SERVER_ARTIFACT_DESTINATION": destination or str(folder / "artifacts"),
                "MLFLOW_AUTH_CONFIG_PATH": str(folder / "auth.ini"),
                "MLFLOW_AUTH_ADMIN_PASSWORD": secrets.token_hex(12),
                "MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex(16),
                "MLFLOW_DISABLE_TELEMETRY": "true",
                "AWS_EC2_METADATA_DISABLED": "true",
                "TOKENS": f"{self._admin_token}=admin {self.token}={READER}",
                **(env or {}),
            },
        )

    def secret(self) -> dict[str, str]:
        """The data of a Secret with which the operator reads this registry."""
        return {"MLFLOW_TRACKING_URI": self.endpoint, "MLFLOW_TRACKING_TOKEN": self.token}

    def environment(self) -> dict[str, str]:
        """The variables with which MLflow's own client writes to this server."""
        return {
            "MLFLOW_TRACKING_URI": self.endpoint,
            "MLFLOW_TRACKING_TOKEN": self._admin_token,
            "MLFLOW_DISABLE_TELEMETRY": "true",
        }

    @contextmanager
    def client(self) -> Iterator[Any]:
        """Points MLflow's functions in this process, such as log_model, at the server. Yields an MlflowClient."""
        with mock.patch.dict(os.environ, self.environment()):
            from mlflow import MlflowClient

            yield MlflowClient()

    def register(self, name: str, model: Path | Mapping[str, bytes]) -> str:
        """Logs a folder or some files as a model's next version, and moves @champion to it. Returns the version."""
        with self.client() as client, tempfile.TemporaryDirectory() as scratch:
            for path, content in {}.items() if isinstance(model, Path) else model.items():
                Path(scratch, path).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, path).write_bytes(content)
            logged = client.create_logged_model("0").model_id
            client.log_model_artifacts(logged, str(model) if isinstance(model, Path) else scratch)
            if not any(each.name == name for each in client.search_registered_models()):
                client.create_registered_model(name)
            version = client.create_model_version(name, f"models:/{logged}", model_id=logged).version
            client.set_registered_model_alias(name, "champion", version)
        return str(version)

    def __enter__(self) -> Self:
        import urllib3

        self._process.start().wait_until_ready(lambda: answers(f"{self.endpoint}/health"))
        created = urllib3.request(
            "POST",
            f"{self.endpoint}/api/2.0/mlflow/users/create",
            json={"username": READER, "password": self.password},
            headers={"Authorization": f"Bearer {self._admin_token}"},
            timeout=60,
        )
        assert created.status == 200, created.data
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
