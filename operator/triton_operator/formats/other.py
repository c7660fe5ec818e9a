"""Any backend that Triton has installed. The config says which, and Triton judges the files."""

from triton_operator.formats.base import Candidate, Evidence, FormatManager
from triton_operator.modelconfig import ModelConfig
from triton_operator.modelconfig.problems import invalid


class OtherStorageManager(FormatManager):
    @classmethod
    def recognise(cls, candidate: Candidate) -> Evidence:
        return Evidence.ANY_BACKEND if candidate.backend else Evidence.NONE

    def complete(self, config: ModelConfig) -> list[str]:
        if not (config.backend or config.platform):
            raise invalid(
                "The format other needs a backend. Name it in spec.config.backend, or in config.pbtxt."
            )
        return []


MANAGER = OtherStorageManager
