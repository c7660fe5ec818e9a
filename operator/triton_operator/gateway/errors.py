"""The error that a client gets, and its form in each API."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

T = TypeVar("T", bound=BaseModel)

_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"


class Rejection(Exception):
    """Ends a request with an HTTP status. `param` is the field at fault, and `code` is OpenAI's word for the cause."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code

    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def for_cohere(self) -> dict[str, Any]:
        return {"message": self.message}


def parse(kind: type[T], body: bytes) -> T:
    """Reads a request's JSON, or raises a Rejection that names the first field at fault."""
    try:
        return kind.model_validate_json(body.removeprefix(_BYTE_ORDER_MARK))
    except ValidationError as invalid:
        error = invalid.errors(include_input=False, include_url=False)[0]
    place = ".".join(map(str, error["loc"]))[:100] or "The body"
    problem = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        problem = f"This field is not supported. The fields are: {', '.join(kind.model_fields)}"
    raise Rejection(400, f"{place}: {problem}.", str(error["loc"][0])[:100] if error["loc"] else None)
