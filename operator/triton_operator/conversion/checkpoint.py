"""Converts a transformers checkpoint. It runs only in the sandbox, and never imports a checkpoint's own code."""

from pathlib import Path

import torch
import transformers

from triton_operator.conversion import export, sentence_modules, tensor_tasks, text_tasks
from triton_operator.conversion.pretrained import load_config, load_model, load_tokeniser, model_class
from triton_operator.conversion.recipe import Proven, Recipe


def warm_up() -> None:
    export.warm_up()
    transformers.logging.disable_progress_bar()
    for name in ("AutoTokenizer", "AutoImageProcessor", "AutoModel", "BertModel"):
        getattr(transformers, name)  # which imports it


def screen(recipe: Recipe, root: Path) -> None:
    """Refuses what can be refused without the weights."""
    model_class(load_config(root / recipe.path), recipe.task)
    if recipe.task.takes_text:
        load_tokeniser(root / recipe.beside)
        sentence_modules.read_recipe(root / recipe.path, recipe.task)


def convert(recipe: Recipe, root: Path, out: Path, threads: int) -> Proven:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    model = load_model(root / recipe.path, recipe.task)
    make = text_tasks.convert if recipe.task.takes_text else tensor_tasks.convert
    return make(model, recipe, root, out, threads)
