"""Pulling from a bucket, and packing archives, for the tests of sources."""

import io
import random
import stat
import tarfile
import time
import zipfile
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from triton_operator.api.spec import Source
from triton_operator.cancellation import Cancellation
from triton_operator.errors import Reason, StallingError, TransientError
from triton_operator.limits import Limits
from triton_operator.repository.digest import hash_file
from triton_operator.sources.access import Access
from triton_operator.sources.fetch import fetch
from triton_operator.sources.http import rate_limits
from triton_operator.sources.listing import list_source


def access_to(minio, endpoint=None, **changes):
    keys = {"access_key": minio.access_key, "secret_key": minio.secret_key}
    return Access(endpoint=endpoint or minio.endpoint, trusted_endpoint=True, **(keys | changes))


class Puller:
    def __init__(self, bucket, access, workdir):
        self.bucket = bucket
        self.access = access
        self.workdir = workdir
        self.limits = Limits()
        self.progress = []

    def listing(self, key, **fields):
        return list_source(
            Source(uri=self.bucket.uri(key), **fields), self.access, self.limits, Cancellation()
        )

    def tree(self, key, *, listing=None, local=(), cancel=None, **fields):
        return fetch(
            Source(uri=self.bucket.uri(key), **fields),
            self.access,
            listing or self.listing(key, **fields),
            self.workdir,
            local=local,
            limits=self.limits,
            progress=lambda done, total: self.progress.append((done, total)),
            cancel=cancel or Cancellation(),
        )

    def __call__(self, key, **options):
        return contents(self.tree(key, **options))


def contents(tree):
    """What is on the disk, after checking that the tree describes exactly that."""
    found = {}
    for path in tree.root.rglob("*"):
        status, name = path.lstat(), path.relative_to(tree.root).as_posix()
        assert status.st_mode in (stat.S_IFDIR | 0o755, stat.S_IFREG | 0o644)
        if path.is_file():
            found[name] = path.read_bytes()
            assert (tree.files[name].size, tree.files[name].digest) == (status.st_size, hash_file(path))
    assert found.keys() == tree.files.keys()
    assert all((tree.root / folder).is_dir() for folder in tree.folders)
    return found


@contextmanager
def refused(reason, *words):
    transient = reason in (Reason.SOURCE_UNREACHABLE, Reason.SOURCE_RATE_LIMITED, Reason.SOURCE_CHANGING)
    with pytest.raises(TransientError if transient else StallingError) as caught:
        yield caught
    assert caught.value.reason == reason, caught.value.message
    for word in words:
        assert word in caught.value.message


@pytest.fixture
def clock(monkeypatch):
    """Stops the time by which rate limits end. `clock.skip(seconds)` moves it on."""
    stopped = SimpleNamespace(now=time.time(), strftime=time.strftime, gmtime=time.gmtime)
    stopped.time = lambda: stopped.now
    stopped.skip = lambda seconds: setattr(stopped, "now", stopped.now + seconds)
    monkeypatch.setattr(rate_limits, "time", stopped)
    monkeypatch.setattr(rate_limits, "_limits", {})
    return stopped


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def tar_of(members, mode="w", **options):
    """Each member is bytes, None for a folder, or (type, link target)."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode, **options) as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.mode, info.mtime = 0o4700, 86400
            if isinstance(content, bytes):
                info.size = len(content)
            else:
                info.type, info.linkname = content or (tarfile.DIRTYPE, "")
            tar.addfile(info, io.BytesIO(content) if info.size else None)
    return packed.getvalue()


def zip_of(members, compression=zipfile.ZIP_DEFLATED):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as zipped:
        for name, content in members.items():
            info = zipfile.ZipInfo(f"{name}/" if content is None else name)
            is_link = isinstance(content, tuple)
            info.external_attr = (stat.S_IFLNK | 0o777 if is_link else 0o700) << 16
            zipped.writestr(info, content[1] if is_link else content or b"", compression)
    return packed.getvalue()
