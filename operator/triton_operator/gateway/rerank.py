"""Cohere's routes: /v1/rerank and /v2/rerank. Each takes the fields of both versions."""

import uuid
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json

from triton_operator.gateway.client import TritonClient
from triton_operator.gateway.errors import Rejection, parse
from triton_operator.gateway.inference import Answer, Question
from triton_operator.gateway.models import ServedModel, Use
from triton_operator.limits import MIB

MAX_DOCUMENTS = 10_000
MAX_QUERY_BYTES = 256 * MIB
"""The limit for the query's size times the number of documents, since the model gets the query with each."""

Positive = Annotated[int, Field(ge=1)]


class RerankRequest(BaseModel):
    """The body of POST /v1/rerank or /v2/rerank."""

    model_config = ConfigDict(extra="forbid", strict=True)

    model: str | None = None
    query: str
    documents: list[str | dict[str, Any]] = Field(min_length=1, max_length=MAX_DOCUMENTS, fail_fast=True)
    top_n: Positive | None = None
    rank_fields: Annotated[list[str], Field(max_length=32, fail_fast=True)] | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: Positive | None = None
    max_chunks_per_doc: Literal[1] | None = None
    priority: int | None = None

    def question_for(self, model: ServedModel) -> Question:
        if model.use is not Use.RERANKING:
            raise Rejection(
                400,
                f"The model {model.name!r} is no reranker, which gives one score for a `text` and a `text_pair`.",
            )
        query, count = self.query.encode(), len(self.documents)
        if len(query) * count > MAX_QUERY_BYTES:
            raise Rejection(
                413,
                f"The query's {len(query)} bytes, once for each of {count} documents, are over the limit of "
                f"{MAX_QUERY_BYTES} bytes. Send a shorter query.",
            )
        inputs = {
            "text": [query] * count,
            "text_pair": [self._text_of(index).encode() for index in range(count)],
        }
        return Question(inputs, ["scores", "logits"] if model.has_logits else ["scores"])

    def _text_of(self, index: int) -> str:
        document = self.documents[index]
        if isinstance(document, str):
            return document
        fields = dict.fromkeys(self.rank_fields or ["text"])
        texts = [document[field] for field in fields if document.get(field) is not None]
        if not texts or not all(isinstance(text, str) for text in texts):
            raise Rejection(
                400, f"documents.{index} must have text in {' or '.join(map(repr, fields))[:200]}."
            )
        return "\n".join(texts)


async def rerank(triton: TritonClient, version: str, body: bytes) -> bytes:
    request = parse(RerankRequest, body)
    answer = await triton.infer(request.model or await _only_reranker(triton), request.question_for)
    meta = {"api_version": {"version": version}} | _token_report(request, answer)
    scores = answer.outputs["scores"].ravel()
    # In FP32 the sigmoid of every large logit is 1, so the logits decide between equal scores.
    order = np.lexsort((-answer.outputs.get("logits", scores).ravel(), -scores))
    results = []
    for index in order[: request.top_n].tolist():
        result = {"index": index, "relevance_score": float(scores[index])}
        if request.return_documents:
            document = request.documents[index]
            result["document"] = {"text": document} if isinstance(document, str) else document
        results.append(result)
    return to_json({"id": str(uuid.uuid4()), "results": results, "meta": meta})


async def _only_reranker(triton: TritonClient) -> str:
    """Gives the model for a request that names none, as version 1 of the API allows."""
    names = [model.name for model in await triton.models() if model.use is Use.RERANKING]
    if len(names) != 1:
        raise Rejection(
            400, f"model is required. The rerankers that are served: {', '.join(names) or 'none'}."
        )
    return names[0]


def _token_report(request: RerankRequest, answer: Answer) -> dict[str, Any]:
    """Gives the token count for `meta`. Refuses an answer that max_tokens_per_doc might have changed."""
    limit = request.max_tokens_per_doc
    if answer.tokens is None:
        unchecked = (
            "max_tokens_per_doc was not applied. The model cuts each document at its own length limit."
        )
        return {"warnings": [unchecked]} if limit else {}
    if limit and (most := max(answer.tokens)) > limit:
        raise Rejection(
            400,
            f"max_tokens_per_doc is {limit}, and documents.{answer.tokens.index(most)} has {most} tokens with the "
            "query. Documents are cut only at the model's own length limit, so leave max_tokens_per_doc out.",
        )
    return {"tokens": {"input_tokens": sum(answer.tokens)}}
