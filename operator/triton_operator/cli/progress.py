"""A progress bar for each model that `sync` is working on."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TaskID,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from triton_operator.api.resource import TritonModel
from triton_operator.reconcile.outcome import Outcome
from triton_operator.reconcile.standalone import Listener


@contextmanager
def progress_bars() -> Iterator[Listener]:
    columns = (
        "{task.description}",
        BarColumn(),
        DownloadColumn(),
        TransferSpeedColumn(),
        TimeRemainingColumn(),
    )
    bars: dict[str, TaskID] = {}
    lock = threading.Lock()

    def show(resource: TritonModel, outcome: Outcome) -> None:
        key, activity = resource.metadata.owner, outcome.activity
        with lock:
            if activity is None:
                if key in bars:
                    display.remove_task(bars.pop(key))
                return
            if key not in bars:
                bars[key] = display.add_task(key, total=None)
            done, total = activity.progress or (None, None)
            display.update(
                bars[key],
                description=f"{resource.model_name}: {activity.reason}",
                completed=done,
                total=total,
            )

    with Progress(*columns, console=Console(stderr=True), transient=True) as display:
        yield show
