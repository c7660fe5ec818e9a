"""A flag for each of the Limits, on any command that takes a `limits` argument."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

import typer

from triton_operator.limits import Limits

_HELP = {
    "max_files": "Files in a model.",
    "max_unpacked_bytes": "The size of a model, unpacked.",
    "max_config_bytes": "The size of a config.pbtxt.",
    "max_tensor_elements": "Elements in an example tensor.",
    "max_inspection_seconds": "Time for one run of a model in the sandbox.",
    "max_inspection_memory_bytes": "Memory for one run of a model in the sandbox.",
}


def with_limit_flags(command: Callable[..., None], *only: str) -> Callable[..., None]:
    flags = [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=field.default,
            annotation=Annotated[
                field.type, typer.Option(min=1, help=_HELP[field.name], rich_help_panel="Limits")
            ],
        )
        for field in fields(Limits)
        if field.name in (only or _HELP)
    ]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        limits = Limits(**{flag.name: arguments.pop(flag.name) for flag in flags})
        command(**arguments, limits=limits)

    own = [each for each in inspect.signature(command).parameters.values() if each.name != "limits"]
    wrapper.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in (*own, *flags)}
    return wrapper
