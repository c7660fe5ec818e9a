"""Loads a checkpoint from its files as its author would: with sentence-transformers, a pipeline or MLflow.

Three things differ from the author's own call. The weights are loaded in FP32, as they are served. No code of the
checkpoint's is run. And the tokeniser is the one that the files describe: see tokeniser.py.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import sentence_transformers
import torch
import transformers

from triton_operator.conversion.export import mlflow_loader, pretrained, tokeniser
from triton_operator.conversion.export.labels import require_named_labels
from triton_operator.conversion.recipe import Recipe
from triton_operator.conversion.tasks.registry import TASKS
from triton_operator.inspection.samples import Array


@dataclass(frozen=True)
class Reference:
    """The library's object for a checkpoint, whose answers are the right ones."""

    caller: Any
    """A SentenceTransformer, a CrossEncoder or a pipeline. For a task that has none, the model itself."""
    model: Any
    """The transformers model inside it."""
    name: str
    notes: tuple[str, ...]

    @contextmanager
    def recording_logits(self) -> Iterator[list[Array]]:
        """Yields a list that gets the logits of each run of the model meanwhile, which a pipeline does not give."""
        seen: list[Array] = []
        with self.model.register_forward_hook(
            lambda model, inputs, output: seen.append(np.asarray(output.logits[0]))
        ):
            yield seen


def load_reference(recipe: Recipe, root: Path) -> Reference:
    """Loads a checkpoint with the recipe's library, and refuses it if its weights do not fit the class."""
    with ExitStack() as patches:
        takes_text = TASKS[recipe.task].takes == "text"
        notes = patches.enter_context(tokeniser.as_saved(root / recipe.beside)) if takes_text else []
        caller, loads = _watching_loads(lambda: _load(recipe, root))
    model, report = loads[-1]
    notes += pretrained.require_fitting_weights(
        model, report, recipe, pretrained.load_config(root / recipe.path)
    )
    if isinstance(caller, transformers.Pipeline) and model is not model.base_model:
        require_named_labels(model.config)
    name = {"transformers": "transformers", "MLflow": "MLflow's pipeline"}.get(recipe.library, recipe.library)
    return Reference(caller, model.eval(), name, tuple(notes))


def _load(recipe: Recipe, root: Path) -> Any:
    if recipe.library == "MLflow":
        return mlflow_loader.flavour("transformers").load_model(str(root), device="cpu", dtype=torch.float32)
    if recipe.library != "transformers":
        kind = getattr(sentence_transformers, recipe.library)
        return kind(str(root / recipe.home), device="cpu", **pretrained.OFFLINE).float().eval()
    folder, entry = root / recipe.path, TASKS[recipe.task]
    model = pretrained.model_class(pretrained.load_config(folder), recipe).from_pretrained(folder)
    if not entry.pipelines:
        return model
    preprocessor = "tokenizer" if entry.takes == "text" else "image_processor"
    options: dict[str, Any] = {
        preprocessor: str(root / recipe.beside),
        "device": "cpu",
        "trust_remote_code": False,
    }
    return transformers.pipeline(entry.pipelines[0], model, **options)  # type: ignore[call-overload]


def _watching_loads(load: Callable[[], Any]) -> tuple[Any, list[tuple[Any, dict[str, Any]]]]:
    """Calls a loader. Also gives each transformers model that it loaded, with the report of which weights fitted."""
    loads = []
    from_pretrained = transformers.PreTrainedModel.from_pretrained.__func__  # type: ignore[attr-defined]

    def watched(kind: Any, *arguments: Any, **options: Any) -> Any:
        options.pop("torch_dtype", None)
        options |= {"dtype": torch.float32, "output_loading_info": True, **pretrained.OFFLINE}
        loads.append(from_pretrained(kind, *arguments, **options))
        config = loads[-1][0].config
        # Neither setting changes an answer, and the export needs both.
        config.use_cache, config.return_dict = False, True
        return loads[-1][0]

    with mock.patch.object(transformers.PreTrainedModel, "from_pretrained", classmethod(watched)):
        return pretrained.loaded("The checkpoint", load), loads
