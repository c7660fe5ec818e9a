"""An ensemble: a config that wires other models together, and an empty version folder."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from triton_operator.formats.base import FormatManager
from triton_operator.formats.folders import Folder, Layout
from triton_operator.modelconfig import ModelConfig
from triton_operator.repository.tree import SourceTree


class EnsembleStorageManager(FormatManager):
    """Manages an ensemble, which has no files and no instances of its own."""

    backend = "ensemble"
    identity: ClassVar[Mapping[str, str]] = {"platform": "ensemble"}

    @classmethod
    def place_files(cls, layout: Layout, tree: SourceTree, config: ModelConfig) -> Layout:
        """Empties the version folders. All versions of an ensemble are alike, so only the newest is kept by default."""
        if len(layout.versions) > 1 and layout.latest == len(layout.versions):
            newest = layout.served[-1]
            return replace(
                layout, versions={newest: Folder()}, served=(newest,), keeps_numbers=None, latest=None
            )
        return replace(layout, versions={number: Folder() for number in layout.versions})

    def _generate_triton_config_inference_mode(self) -> list[str]:
        return []


MANAGER = EnsembleStorageManager
