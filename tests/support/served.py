"""One real Triton for a module's tests, each of which has a volume and model names of its own."""

import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from dev.triton import Triton
from tests.support.pipeline import Pipeline

ROW = np.array([[1, 2, 3]], np.float32)


def triton_fixture(**options):
    """Makes a module's fixture `triton`, which `site` uses. The options are those of Triton."""

    @pytest.fixture(scope="module")
    def triton(needs_triton, tmp_path_factory):
        folder = tmp_path_factory.mktemp("served")
        with Triton(folder / "volume" / "repository", folder, **options) as server:
            yield server

    return triton


triton = triton_fixture()


@pytest.fixture
def site(triton, minio, bucket, sandbox):
    credentials = minio.environment() | {"AWS_ENDPOINT_URL": minio.endpoint}
    with closing(Pipeline(triton.repository.parent, bucket, credentials, sandbox)) as running:
        running.serve_with(triton)
        yield running
        for name in list(running.resources):
            triton.unload(running.resources[name].model_name)
        for folder in (*triton.repository.iterdir(), running.root / ".triton-operator"):
            shutil.rmtree(folder, ignore_errors=True)


def backend_folder(triton, name):
    return Path(triton.local_flags[0].partition("=")[2], name)


def install_backend(triton, name, source):
    """Adds a backend that is written in Python, for which Triton itself chooses and checks as for any."""
    folder = backend_folder(triton, name)
    folder.mkdir(exist_ok=True)
    (folder / "model.py").write_text(source)
