"""An index of the repository's hidden folders, which hold trials and networks.

Every pass looks for its model's hidden folders. If each listed the repository for that, a pass would take longer with
every model that the volume holds.
"""

import os
import threading
from pathlib import Path


def model_in(name: str, prefix: str) -> str:
    """Gives the MODEL of a name PREFIXMODEL-DIGEST. A name without the prefix is returned as it is."""
    return name.removeprefix(prefix).rpartition("-")[0] if name.startswith(prefix) else name


class HiddenFolders:
    """The names in a repository that start with a dot. Whoever creates such a folder calls `add` afterwards."""

    def __init__(self, repository: Path) -> None:
        self._repository = repository
        self._lock = threading.Lock()
        self._names: set[str] = set()
        self._scanned = False

    def add(self, name: str) -> None:
        with self._lock:
            self._names.add(name)

    def scan(self) -> list[str]:
        """Lists the repository, to find what an earlier process left. Returns the hidden names that it has now."""
        found = [name for name in os.listdir(self._repository) if name.startswith(".")]
        with self._lock:
            self._names.update(found)
            self._scanned = True
        return found

    def of_model(self, prefix: str, model: str) -> list[str]:
        """Returns a model's folders with this prefix. A file is only the placeholder of a removed folder."""
        if not self._scanned:
            self.scan()
        with self._lock:
            named = {name for name in self._names if name.startswith(f"{prefix}{model}-")}
            self._names -= {name for name in named if not (self._repository / name).is_dir()}
            return sorted(name for name in named & self._names if model_in(name, prefix) == model)
