"""Stops the pipeline at its Nth change to the filesystem, as if the process had died there."""

import errno
import os
import shutil
from contextlib import contextmanager, suppress

import pytest

from triton_operator.repository import files

CHANGES = [(os, "rename"), (os, "link"), (files, "exchange"), (shutil, "rmtree")]
if os.environ.get("MORE_CRASHES"):  # these touch nothing that is live, and more than double the time
    CHANGES += [(os, "unlink"), (os, "mkdir")]


class Crash(BaseException):
    pass


@contextmanager
def like_nfs():
    """No exchange of directories, and trees that cannot be removed because a file in them stays busy."""
    unlink = os.unlink

    def busy(path, *, dir_fd=None):
        if dir_fd is not None and path == "weights":
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY), path)
        unlink(path, dir_fd=dir_fd)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "exchange", lambda first, second: False)
        patch.setattr(os, "unlink", busy)
        yield


@contextmanager
def crashing_at(step):
    """Yields the changes that were attempted. From the fatal one on, none takes effect."""
    attempts = []

    def counted(function):
        def call(*args, **kwargs):
            attempts.append((function.__name__, args))
            if len(attempts) > step:
                raise Crash
            return function(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in CHANGES:
            patch.setattr(owner, name, counted(getattr(owner, name)))
        with suppress(Crash):
            yield attempts
