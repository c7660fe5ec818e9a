"""A progress line for long waits. It needs only the standard library, since it also wraps the first install.

`python -m dev.progress WHAT COMMAND...` runs a command behind one, and shows its output only if it fails.
"""

import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_QUIET_SECONDS = 3
_SECONDS_A_DOT = 2


@contextmanager
def waiting(what: str) -> Iterator[None]:
    """Prints `what` and a growing row of dots, once the block has lasted a few seconds."""
    started, over = time.monotonic(), threading.Event()

    def tick() -> None:
        if over.wait(_QUIET_SECONDS):
            return
        print(f"{what} .", end="", file=sys.stderr, flush=True)
        while not over.wait(_SECONDS_A_DOT):
            print(".", end="", file=sys.stderr, flush=True)
        print(f" {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)

    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        over.set()
        ticker.join()


def run_quietly(command: Sequence[str]) -> None:
    """Runs a command, and exits with its output if it fails."""
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{result.stdout}")


if __name__ == "__main__":
    with waiting(sys.argv[1]):
        run_quietly(sys.argv[2:])
