"""The problems of manifests."""

from collections.abc import Iterator
from pathlib import Path

from pydantic.alias_generators import to_camel

from triton_operator import modelconfig
from triton_operator.api.manifests import read_manifests
from triton_operator.api.resource import TritonModel
from triton_operator.api.spec import Check, check_model_name
from triton_operator.errors import ModelError
from triton_operator.modelconfig import ModelConfig
from triton_operator.modelconfig.problems import Problem
from triton_operator.modelconfig.validation import override_problems, problems


def manifest_problems(path: Path) -> Iterator[str]:
    found = check_manifests(path)
    yield from [f"{path}: this holds no TritonModel or Secret"] if found is None else found


def check_manifests(path: Path) -> list[str] | None:
    """None if there is nothing to check."""
    manifests, found = read_manifests([path])
    claims: dict[str, TritonModel] = {}
    for model in manifests.models:
        document = manifests.document_of(model)
        here = ("spec", "modelName") if model.spec.model_name else ("metadata", "name")
        try:
            check_model_name(model.model_name)
        except ModelError as error:
            found.append(document.complaint(here, error.message))
        if (first := claims.setdefault(model.model_name, model)) is not model:
            problem = f"{first.metadata.owner} also serves {model.model_name!r}; give one another modelName"
            found.append(document.complaint(here, problem))
        for field, problem in _override_problems(model):
            steps = (to_camel(step) if isinstance(step, str) else step for step in field)
            found.append(document.complaint(("spec", "config", *steps), problem))
    return found if found or manifests.documents else None


def _override_problems(model: TritonModel) -> Iterator[Problem]:
    override = model.spec.config or {}
    if override.get("name", "") not in ("", model.model_name):
        yield Problem(("name",), f"the model is named {model.model_name!r}; use spec.modelName instead")
    if model.spec.source is None:  # so this is the whole config
        yield from problems(
            modelconfig.merge(ModelConfig(name=model.model_name, platform="ensemble"), override)
        )
    elif override and Check.CONFIG not in model.spec.skip_checks:
        yield from override_problems(override)
