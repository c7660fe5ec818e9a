"""How long a model takes to be inspected and given a config."""

import statistics
import tempfile
import time
from pathlib import Path

from dev import pretrained
from dev.staging import Staged, spec_with
from triton_operator.limits import Limits
from triton_operator.sandbox.confinement import SandboxMode
from triton_operator.sandbox.runner import Sandbox

RUNS = 3


def run() -> None:
    import torch

    with tempfile.TemporaryDirectory() as folder:
        small = Path(folder, "small.pt")
        torch.jit.trace(torch.nn.Linear(4, 2), torch.ones(1, 4)).save(str(small))
        models = {
            "A small traced model": small,
            "MiniLM, TorchScript": pretrained.minilm_torchscript(),
            "MiniLM, ONNX": pretrained.minilm_onnx(),
            "ResNet-50, TorchScript": pretrained.resnet50_torchscript(),
        }
        print(f"Medians of {RUNS}. The first model also starts the sandbox, which imports the runtime.\n")
        print("| Model | As the first model | As a later model | Same content again |\n|---|---|---|---|")
        for name, path in models.items():
            medians = map(statistics.median, zip(*(_measure(path) for _ in range(RUNS)), strict=True))
            print(f"| {name} | {' | '.join(f'{seconds:.3f} s' for seconds in medians)} |", flush=True)


def _measure(model: Path) -> list[float]:
    sandbox = Sandbox(SandboxMode.AUTO, Limits())
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        # Each workspace has its own cache of findings.
        first, later = (
            Staged(model, Path(folder, name), "model", spec_with()) for name in ("first", "later")
        )
        for staged in (first, later, later):
            began = time.perf_counter()
            staged.examine(sandbox)
            seconds.append(time.perf_counter() - began)
    sandbox.close()
    return seconds
