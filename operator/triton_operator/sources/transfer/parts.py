"""Decides whether the parts of a file are read in parallel, or in order from one reply."""

import threading
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from triton_operator.sources.transfer.remote import RangeIgnored, RemoteObject
from triton_operator.sources.transfer.workers import WorkItem


def read_parts(
    remote: RemoteObject, parts: Sequence[WorkItem], first: tuple[int, int], buffer: memoryview
) -> list[WorkItem]:
    """Reads the parts of a file, or returns the work that will. `first` is the first range that the parts will read.

    If the server stops honouring ranges midway, the parts that it refused are read in order once the others have ended.
    """
    if len(parts) == 1 or not remote.try_parallel(*first):
        return _in_order(remote, parts, buffer)
    lock, running, refused = threading.Lock(), len(parts), list[int]()

    def read(index: int, buffer: memoryview) -> list[WorkItem]:
        nonlocal running
        following: list[WorkItem] = []
        try:
            following += parts[index](buffer) or ()
        except RangeIgnored:
            refused.append(index)
        with lock:
            running -= 1
            if running or not refused:
                return following
        remote.close()
        return _in_order(remote, [parts[each] for each in sorted(refused)], buffer)

    return [partial(read, index) for index in range(len(parts))]


def _in_order(remote: RemoteObject, parts: Sequence[WorkItem], buffer: memoryview) -> list[WorkItem]:
    with closing(remote):
        return [following for part in parts for following in part(buffer) or ()]
