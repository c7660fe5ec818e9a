"""OpenAI's routes: /v1/embeddings and /v1/models."""

import asyncio
import base64
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, field_validator
from pydantic_core import to_json

from triton_operator.api.text_models import PROMPT_NAME
from triton_operator.gateway.client import TritonClient
from triton_operator.gateway.errors import Rejection, parse
from triton_operator.gateway.inference import Question
from triton_operator.gateway.models import ServedModel, Use

MAX_INPUTS = 2048
# Writing more values than this would hold other requests up for over a millisecond, so a thread does it.
_INLINE_VALUES = 16_384
# What NVIDIA's and Cohere's clients call the two usual prompts.
_OTHER_NAMES = {"passage": "document", "search_document": "document", "search_query": "query"}


class EmbeddingRequest(BaseModel):
    """The body of POST /v1/embeddings."""

    model_config = ConfigDict(extra="forbid", strict=True)

    model: str
    input: list[str] = Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)
    input_type: str | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] | None = None
    user: str | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], int | list):
            raise ValueError(
                "Token arrays are not supported, because each model has a tokeniser of its own. Send text. "
                "With LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
            )
        return [value] if isinstance(value, str) else value

    def question_for(self, model: ServedModel) -> Question:
        if model.use is not Use.EMBEDDING:
            message = f"The model {model.name!r} does not turn a batch of `text` into an `embedding`."
            raise Rejection(400, message, "model")
        if self.dimensions and self.dimensions > model.size:
            size = f"has {model.size}" if model.size > 0 else "does not state how many it has"
            raise Rejection(400, f"dimensions is {self.dimensions}, and the model {size}.", "dimensions")
        inputs = {"text": [text.encode() for text in self.input]}
        if self.input_type:
            inputs[PROMPT_NAME] = [_prompt_name(model, self.input_type).encode()] * len(self.input)
        return Question(inputs, [Use.EMBEDDING.value])


def _prompt_name(model: ServedModel, input_type: str) -> str:
    for name in (input_type, _OTHER_NAMES.get(input_type, input_type)):
        if name in model.prompts:
            return name
    advice = (
        f"Its prompts are: {', '.join(model.prompts)}. spec.prompts adds others."
        if model.prompts
        else "Leave input_type out, or set spec.prompts, which converts a checkpoint again with named prompts."
    )
    raise Rejection(400, f"The model has no prompt {input_type[:100]!r}. {advice}", "input_type")


async def embed(triton: TritonClient, body: bytes) -> bytes:
    request = parse(EmbeddingRequest, body)
    answer = await triton.infer(request.model, request.question_for)
    vectors, tokens = answer.outputs[Use.EMBEDDING.value], answer.tokens
    if vectors.size > _INLINE_VALUES:
        return await asyncio.to_thread(_reply, request, vectors, tokens)
    return _reply(request, vectors, tokens)


def _reply(request: EmbeddingRequest, vectors: NDArray[np.float32], tokens: list[int] | None) -> bytes:
    """Writes the answer. `usage` is left out if the model counts no tokens, since any number would be false."""
    if request.dimensions and request.dimensions < vectors.shape[1]:
        vectors = vectors[:, : request.dimensions]
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)

    def item(index: int, vector: NDArray[np.float32]) -> bytes:
        is_base64 = request.encoding_format == "base64"
        values = base64.b64encode(vector.tobytes()) if is_base64 else vector.tolist()
        return to_json({"object": "embedding", "index": index, "embedding": values})

    # Row by row, so that only one row at a time is held as Python's floats.
    data = b",".join(item(index, vector) for index, vector in enumerate(vectors))
    usage = b""
    if tokens is not None:
        usage = b',"usage":' + to_json(dict.fromkeys(("prompt_tokens", "total_tokens"), sum(tokens)))
    return b'{"object":"list","model":%b,"data":[%b]%b}' % (to_json(request.model), data, usage)


async def list_models(triton: TritonClient) -> bytes:
    return to_json({"object": "list", "data": [_listed(model) for model in await triton.models()]})


async def retrieve_model(triton: TritonClient, name: str) -> bytes:
    model = await triton.describe(name)
    if not model.use:
        message = f"The model {name!r} neither embeds nor reranks texts. Call it through Triton's own API."
        raise Rejection(404, message, "model", "model_not_found")
    return to_json(_listed(model))


def _listed(model: ServedModel) -> dict[str, Any]:
    return {"id": model.name, "object": "model", "created": 0, "owned_by": "triton"}
