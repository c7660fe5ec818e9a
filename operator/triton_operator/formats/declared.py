"""What a model's author and its resource say about it, before anything is inspected."""

from triton_operator import modelconfig
from triton_operator.api.spec import Check, Spec
from triton_operator.errors import StallingError
from triton_operator.modelconfig import ModelConfig


def parse_bundled(text: str, spec: Spec) -> ModelConfig:
    return modelconfig.parse(text, allow_placeholders=Check.CONFIG in spec.skip_checks)


def declared_config(bundled: str | None, spec: Spec) -> ModelConfig | None:
    """The bundled config under spec.config. None for one that does not parse and is to be passed through."""
    try:
        base = parse_bundled(bundled or "", spec)
    except StallingError:
        if Check.CONFIG in spec.skip_checks and not spec.config:
            return None
        raise
    return modelconfig.merge(base, spec.config or {})
