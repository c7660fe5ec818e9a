"""Looking at a volume and at statuses. The models themselves are in dev.samples."""

import os

UNTRIED = {"skipChecks": ["Trial"]}
"""For a test of what a rollout does by itself."""


def snapshot(folder):
    """Everything that would make Triton reload."""
    return {
        str(path.relative_to(folder)): (status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_mode)
        for path in (folder, *folder.rglob("*"))
        for status in [path.lstat()]
    }


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def versions_on_disk(folder):
    return sorted(int(name) for name in os.listdir(folder) if name.isdigit())


def leftovers(volume):
    own = [path for part in ("staging", "trash") for path in (volume / ".triton-operator" / part).iterdir()]
    return own + trials(volume / "repository")


def reason(status, kind="Ready"):
    return status.condition(kind).reason


def message(status, kind="Ready"):
    return status.condition(kind).message


def trials(repository):
    return [name for name in os.listdir(repository) if name.startswith(".trial-")]


def waits_for(gate):
    """An `on_load` that blocks until the file exists."""
    return f"import os, time\n        while not os.path.exists({str(gate)!r}): time.sleep(0.05)"
