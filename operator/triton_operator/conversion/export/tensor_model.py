"""Makes one ONNX file of a checkpoint that takes pixels, or that is served with its own tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from triton_operator.conversion.export import onnx_file
from triton_operator.conversion.export.guards import guards_of, user_inputs
from triton_operator.conversion.export.libraries import Reference
from triton_operator.conversion.export.nan_inputs import reject_wrong_nan
from triton_operator.conversion.export.proof import answer_of, compare, load_converted
from triton_operator.conversion.export.tensor_proof import compare_on
from triton_operator.conversion.export.varied_inputs import Probe
from triton_operator.conversion.recipe import Proven, Recipe
from triton_operator.inspection.samples import Array

Forward = Callable[[dict[str, Tensor]], dict[str, Tensor]]


@dataclass
class TensorOriginal:
    """A checkpoint that clients send tensors to, with what its task says of how to serve it."""

    recipe: Recipe
    reference: Reference
    forward: Forward
    """Runs the library's model from the inputs to the outputs, by name. This becomes the ONNX file."""
    example: dict[str, Tensor]
    axes: tuple[int, ...]
    """The axes of each input that are to take any size."""
    exchanges: Sequence[tuple[list[Array], list[Array]]] = ()
    """Inputs, with the outputs that the task's pipeline gave for the images that the inputs were made from."""
    probes: Sequence[Probe] = ()
    """Further inputs, on which `forward` is the reference."""
    amend: Callable[[Any], None] = lambda graph: None
    """Changes the ONNX graph before it is saved."""
    preprocessing: tuple[str, str] | None = None
    """What a client does to an image, and the class that does so."""
    meaning: dict[str, str] = field(default_factory=dict)
    filename: str = onnx_file.MODEL

    def convert(self, out: Path) -> Proven:
        names = list(self.example)
        network = onnx_file.Traceable(self.reference.model, names, self.forward).eval()
        program = onnx_file.trace(network, self.example, dict.fromkeys(names, self.axes))
        # A guard that a proof's input fails is an artefact of tracing, or else the proof fails on that input.
        shapes = [[each.shape for each in inputs] for inputs in self._answerable()]
        stated = guards_of(program, dict(zip(names, user_inputs(program).values(), strict=True)))
        guards = [guard for guard in stated if all(map(guard.holds, shapes))]
        outputs = list(self.forward(self.example))
        takes_ids = "input_ids" in names
        onnx_file.save(
            program, out / self.filename, names, outputs, guards, checks_values=takes_ids, amend=self.amend
        )
        if self.filename == onnx_file.MODEL:  # an image model's own code keeps NaN from its network
            example = [each.numpy() for each in self.example.values()]
            reject_wrong_nan(self._run, out / self.filename, example, torch.get_num_threads())
        return self.prove(out)

    def prove(self, folder: Path) -> Proven:
        converted = load_converted(folder / self.filename, torch.get_num_threads())
        difference, answered = compare_on(self._run, converted, self.probes)
        for inputs, expected in self.exchanges:
            asked = f"{len(inputs[0])} image(s)"
            difference = max(difference, compare(expected, answer_of(converted, inputs, asked), asked))
        requests = [*(inputs for inputs, _ in self.exchanges), *(probe.inputs for probe in answered)]
        shapes = ", ".join(dict.fromkeys(str(list(inputs[0].shape)) for inputs in requests))
        note = (
            f"Converted {type(self.reference.model).__name__} for {self.recipe.task}, and compared it with "
            f"{self.reference.name} on {len(requests)} requests, of the shapes {shapes}."
        )
        if not self.preprocessing:
            return Proven(difference, (note, *self.reference.notes), meaning=self.meaning)
        steps, processor = self.preprocessing
        meaning = self.meaning | {"the preprocessing": repr(steps)}
        return Proven(
            difference, (note, *self.reference.notes), f"{steps}. {processor} does all of that.", meaning
        )

    def _answerable(self) -> list[list[Array]]:
        return [*(inputs for inputs, _ in self.exchanges), *(probe.inputs for probe in self.probes)]

    def _run(self, inputs: Sequence[Array]) -> list[Array]:
        return onnx_file.arrays_of(
            self.forward(dict(zip(self.example, map(torch.from_numpy, inputs), strict=True)))
        )
