"""What a model's config says about the route that can use the model."""

import json
import re
from dataclasses import dataclass
from enum import Enum
from typing import Any

from tritonclient.grpc import model_config_pb2  # type: ignore[import-untyped]

from triton_operator.api.text_models import NETWORK, PROMPTS, TASK

# The names of trials and networks start with a dot.
PUBLIC_NAME = re.compile(r"\w[\w.-]{0,254}", re.ASCII)


class Use(Enum):
    """What a model can be used for. The value is the output that the route reads."""

    EMBEDDING = "embedding"
    RERANKING = "scores"


@dataclass(frozen=True)
class ServedModel:
    """A model that a replica serves. Its tensors decide its use, so a model that a user wrote can have a use too."""

    name: str
    use: Use | None
    size: int = 0
    """The length of a row of the use's output, or -1 if the length varies."""
    max_batch_size: int = 0
    prompts: tuple[str, ...] = ()
    counts_tokens: bool = False
    has_logits: bool = False

    @classmethod
    def from_config(cls, config: Any) -> "ServedModel":
        texts = {each.name for each in config.input if _width(each, model_config_pb2.TYPE_STRING) in (1, -1)}
        required = {each.name for each in config.input if not each.optional}
        widths = {each.name: _width(each, model_config_pb2.TYPE_FP32) for each in config.output}
        if not config.max_batch_size or config.model_transaction_policy.decoupled:
            return cls(config.name, None)
        if widths.get("embedding") and required <= {"text"} <= texts:
            use = Use.EMBEDDING
        elif widths.get("scores") == 1 and required <= {"text", "text_pair"} <= texts:
            use = Use.RERANKING
        else:
            return cls(config.name, None)
        # The parameters are those of a converted model. A user's own model may give these names another meaning.
        parameters = config.parameters if NETWORK in config.parameters else {}
        prompts = json.loads(parameters[PROMPTS].string_value) if PROMPTS in parameters else ()
        return cls(
            config.name,
            use,
            widths[use.value],
            config.max_batch_size,
            tuple(prompts),
            counts_tokens=TASK in parameters,
            has_logits=widths.get("logits") == 1,
        )


def _width(tensor: Any, data_type: int) -> int:
    """Gives the length of a row of a tensor, or 0 if the tensor has another type or its rows are not vectors."""
    return int(tensor.dims[0]) if tensor.data_type == data_type and len(tensor.dims) == 1 else 0
