"""A backend written against tritonbackend.h, and shipped with its model.

Triton never loads a library again from a path that it has used, even after an unload. So a library is
published under a name that has its digest, and the config's runtime names that.
"""

import re
from collections.abc import Iterable

from triton_operator.errors import StallingError, invalid_artifact
from triton_operator.inspection.elf import read_library
from triton_operator.managers.format_manager import FormatManager
from triton_operator.modelconfig import ModelConfig
from triton_operator.repository.digest import hash_value

LIBRARY = re.compile(r"libtriton_(?P<backend>[A-Za-z0-9_.-]+?)(?P<digest>\.[0-9a-f]{12})?\.so")


def published_name(backend: str, digests: Iterable[str]) -> str:
    """Versions share a config, so their different libraries share a name."""
    distinct = list(digests)
    digest = distinct[0] if len(set(distinct)) == 1 else hash_value(distinct)
    return f"libtriton_{backend}.{digest[:12]}.so"


def missing_library(where: str, backend: str) -> StallingError:
    return invalid_artifact(
        f"{where} has no libtriton_{backend or 'BACKEND'}.so. Upload the library and name its backend in the "
        "config, or set spec.format to other for a backend that is installed in Triton.",
    )


class CustomStorageManager(FormatManager):
    def complete(self, config: ModelConfig) -> list[str]:
        # Triton's order of search.
        for folder in (self._storage_info.model_version_path, self._storage_info.model_path):
            for path in sorted(folder.glob("libtriton_*.so")):
                match = LIBRARY.fullmatch(path.name)
                if match and match["digest"] and config.backend in ("", match["backend"]):
                    library = read_library(path, f"libtriton_{match['backend']}.so")
                    config.backend, config.runtime = match["backend"], path.name
                    return [
                        f"{path.name} is built for {library.architecture}, with {', '.join(library.hooks)}."
                    ]
        raise missing_library("The model", config.backend)
