"""Points a model's paths to its own folder at the trial's folder, so that the trial reads the new files.

A path such as /models/ranker/1/weights would otherwise lead to the version that is served. Only the trial's copy of
a file is rewritten. /data/ranker may look the same and be another folder, and the operator does not know where a
server has mounted the repository, so the server is asked.
"""

import re
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

from triton_operator.formats import written_paths
from triton_operator.formats.references import leads_into_model, written_parent
from triton_operator.formats.written_paths import FileText, Mention
from triton_operator.modelconfig import ModelConfig, lenient_parse, parse
from triton_operator.repository.record import CONFIG, Revision

LOCATOR_CONFIG = parse("""
    backend: "python"
    instance_group { kind: KIND_CPU }
    input { name: "folders" data_type: TYPE_STRING dims: -1 }
    output { name: "found" data_type: TYPE_BOOL dims: -1 }
""")
LOCATOR_SOURCE = b"""\
import os
import numpy
import triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, args):
        self.name = args["model_name"].encode()

    def execute(self, requests):
        folders = requests[0].inputs()[0].as_numpy()
        found = numpy.array([os.path.isdir(os.path.join(folder, self.name)) for folder in folders])
        return [pb.InferenceResponse([pb.Tensor("found", found)])]
"""
"""A Python model that says which of some folders hold the model itself, and so are the repository."""

FindRepository = Callable[[list[str]], Collection[str] | None]
"""Picks the folders that are the repository on the trial's server. Returns None if the server cannot say."""


@dataclass(frozen=True)
class OwnPaths:
    """The places where a revision's files and config name the model's own folder."""

    model: str
    files: Mapping[str, tuple[FileText, list[Mention]]]
    """By path in the model's directory. A config is among them only if the operator cannot parse it."""
    parameters: Mapping[str, tuple[FileText, list[Mention]]]

    def files_for(self, trial: str) -> dict[str, bytes]:
        """Returns the new content of each file that names the folder, by path."""
        return {
            path: text.renamed(mentions, self.model, trial).encode(errors="surrogateescape")
            for path, (text, mentions) in self.files.items()
        }

    def config_for(self, trial: str, config: ModelConfig) -> ModelConfig:
        copy = deepcopy(config)
        for key, (text, mentions) in self.parameters.items():
            copy.parameters[key].string_value = text.renamed(mentions, self.model, trial)
        return copy


def find_own_paths(
    model: str, revision: Revision, locate: Callable[[str], Path], find_repository: FindRepository
) -> OwnPaths:
    """Searches a revision for paths to the model's own folder. `locate` says where each of its files lies now."""
    config, entries = lenient_parse(revision.config), revision.entries()
    texts = {} if config.ByteSize() else {CONFIG: FileText(revision.config)}
    # Parsing is slow, so it is spared for a file in which the name stands beside no slash or quote.
    hint = re.compile(rf"""/{re.escape(model)}(?![\w.-])|(?<![\w.-]){re.escape(model)}["'/]""".encode())
    for path, entry in (item for files in entries.values() for item in files.items()):
        if written_paths.is_searched(path, entry.size) and hint.search(data := locate(path).read_bytes()):
            texts[path] = written_paths.read(path, data)
    values = {key: FileText(value.string_value) for key, value in config.parameters.items()}
    mentions = {text: list(text.mentions(model)) for text in (*texts.values(), *values.values())}
    parents = {parent for found in mentions.values() for each in found if (parent := written_parent(each))}
    repository = find_repository(sorted(parents)) if parents else None

    def is_own(mention: Mention) -> bool:
        if repository is not None and (parent := written_parent(mention)):
            return parent in repository
        return leads_into_model(mention, entries)

    def with_own(found: Mapping[str, FileText]) -> dict[str, tuple[FileText, list[Mention]]]:
        return {
            key: (text, own) for key, text in found.items() if (own := list(filter(is_own, mentions[text])))
        }

    return OwnPaths(model, with_own(texts), with_own(values))
