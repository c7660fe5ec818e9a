"""Finds the files that hold the weights of a version's ONNX graphs, which a trial must not reach through links.

ONNX Runtime refuses such a file if a symbolic link leads out of the graph's folder. The library onnx refuses any
symbolic link, and any file that has a second hard link.
"""

import posixpath
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from triton_operator.limits import MIB
from triton_operator.repository.record import Revision

# As protobuf encodes the entry "location" of a tensor's external_data, up to the length of its value.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x1f])")
_OVERLAP = 8192
"""More than the longest entry that the pattern allows."""


def external_data(revision: Revision, version: int, locate: Callable[[str], Path]) -> set[str]:
    """Lists the files of weights by their paths in the model's directory. `locate` says where a file lies now."""
    paths = {*revision.shared, *(f"{version}/{path}" for path in revision.versions[version].files)}
    return paths & {
        posixpath.normpath(posixpath.join(posixpath.dirname(graph), location))
        for graph in paths
        if graph.lower().endswith(".onnx")
        for location in _locations(locate(graph))
    }


def _locations(graph: Path) -> Iterator[str]:
    """Searches a graph's bytes, since parsing would hold all of them in memory. Some results may be no path."""
    with graph.open("rb") as file:
        window = b""
        while block := file.read(MIB):
            window = window[-_OVERLAP:] + block
            for match in _LOCATION.finditer(window):
                length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(match[1]))
                yield window[match.end() : match.end() + length].decode(errors="surrogateescape")
