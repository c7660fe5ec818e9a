"""Inspects and exports a module for the Python library, in the caller's own process and with no sandbox."""

import io
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from triton_operator.errors import StallingError
from triton_operator.inspection import eager, torchscript
from triton_operator.inspection.binding import positions
from triton_operator.inspection.failures import Rejected, cause, failed
from triton_operator.inspection.findings import VARIABLE, Example, Findings, Naming
from triton_operator.inspection.samples import Array, Style, sample
from triton_operator.inspection.subject import Subject, attempt
from triton_operator.inspection.tensors import Caller, example_of, to_array

_TRAINING_ONLY = (torch.nn.modules.dropout._DropoutNd, torch.nn.modules.batchnorm._BatchNorm)
_ADVICE = "Make its forward scriptable. If you know a trace to be right, pass the result of torch.jit.trace."
# The functions that take a tensor's values out of torch, where a trace cannot follow them.
_LEAVING_TORCH = {
    "__bool__": "a condition on a tensor", "__int__": "int()", "__float__": "float()",
    "item": "item()", "tolist": "tolist()", "numpy": "numpy()", "__array__": "a conversion to NumPy",
    "__index__": "a tensor that is used as an integer", "__contains__": "the operator in",
    "equal": "equal()", "allclose": "allclose()", "is_nonzero": "is_nonzero()",
}  # fmt: skip
_READS_NO_VALUES = re.compile(r"aten::(size|numel|\w+_like|new_\w+)")
_READS_FIRST_INPUT = re.compile(r"aten::(type|expand|view|reshape)_as")


@dataclass(frozen=True)
class _Inputs:
    """The example inputs that the library's caller gave."""

    values: dict[str, Any]
    """The tensors by name, in the order of forward's arguments."""
    by_name: bool

    @property
    def examples(self) -> list[Example]:
        return [example_of(name, value) for name, value in self.values.items()]

    def bound_to(self, model: torch.nn.Module) -> Callable[..., Any]:
        if not self.by_name:
            return model
        return lambda *values: model(**dict(zip(self.values, values, strict=True)))


def inspect(model: torch.nn.Module, example_inputs: Mapping[str, Any], named: bool) -> Findings:
    inputs = _bind(model, example_inputs, named)
    return eager.inspect_positional(Caller(inputs.bound_to(model), eager.device_of(model)), inputs.examples)


def export(
    model: torch.nn.Module, example_inputs: Mapping[str, Any], named: bool
) -> tuple[torchscript.LoadedScript, Findings]:
    """Converts a model to TorchScript and inspects the result. It traces the model, or scripts it if the trace is
    wrong.
    """
    inputs = _bind(model, example_inputs, named)
    device = eager.device_of(model)
    if isinstance(model, torch.jit.ScriptModule):
        return _inspect_copy(model, inputs, device)
    problems = []
    for convert, doing in ((_trace, "Tracing"), (_script, "Scripting")):
        try:
            loaded, findings = _inspect_copy(convert(model, inputs), inputs, device)
            if not findings.deterministic or _agrees(model, inputs, loaded, findings):
                return loaded, findings
            problems.append(f"{doing} it changes its answers to other inputs than the examples.")
        except _FixedValue as error:
            problems.append(f"Tracing it changes its answers, since {error} would keep the examples' result.")
        except StallingError:
            if not problems:
                raise
        except Exception as error:
            problems.append(f"{doing} it fails: {cause(error)}.")
    raise failed(f"The model cannot be exported. {' '.join(problems)} {_ADVICE}")


def _bind(model: torch.nn.Module, example_inputs: Mapping[str, Any], named: bool) -> _Inputs:
    if not example_inputs:
        raise failed("example_inputs is empty. Give a tensor for each input of the model.")
    for name, module in model.named_modules():
        # Running it would also change the caller's running statistics.
        if module.training and isinstance(module, _TRAINING_ONLY):
            raise failed(
                f"{name or 'The model'} ({type(module).__name__}) is in training mode, where it is not "
                "deterministic or depends on the batch. Call model.eval() first."
            )
    names = list(example_inputs)
    arguments = eager.argument_names(model, len(names))
    ordered = [name for _, name in sorted(zip(positions(names, arguments), names, strict=True))]
    return _Inputs({name: example_inputs[name] for name in ordered}, named or set(names) <= set(arguments))


def _trace(model: torch.nn.Module, inputs: _Inputs) -> Any:
    given = {"example_kwarg_inputs": inputs.values} if inputs.by_name else {}
    positional = None if given else tuple(inputs.values.values())
    with torch.no_grad(), warnings.catch_warnings(), _RefuseFixedValues():
        # The tracer warns of every condition on a size too, which _agrees tests.
        warnings.simplefilter("ignore")
        return torch.jit.trace(model, positional, strict=False, check_trace=False, **given)  # type: ignore[no-untyped-call]


class _FixedValue(Exception):
    """A trace would fix something that depends on the values of a request. The message names the operation."""


class _RefuseFixedValues(torch.overrides.TorchFunctionMode):
    """Stops a trace when Python reads a value that comes from the inputs. No sample need take the other branch."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        reading = _LEAVING_TORCH.get(getattr(function, "__name__", ""))
        tensors = (each for each in arguments if isinstance(each, torch.Tensor))
        if reading and torch._C._get_tracing_state() and any(map(_comes_from_inputs, tensors)):
            raise _FixedValue(reading)
        return function(*arguments, **options or {})


def _comes_from_inputs(tensor: torch.Tensor) -> bool:
    """Says whether the running trace has computed a tensor from the values of an input, and not only from sizes."""
    waiting, seen = [torch._C._get_value_trace(tensor.detach())], set()  # type: ignore[attr-defined]
    while waiting:
        node = (value := waiting.pop()).node()
        if node.kind() == "prim::Param" and value.type().kind() != "ClassType":  # which is the module itself
            return True
        if value.unique() not in seen and not _READS_NO_VALUES.fullmatch(node.kind()):
            seen.add(value.unique())
            waiting += [node.inputsAt(0)] if _READS_FIRST_INPUT.fullmatch(node.kind()) else node.inputs()
    return False


def _script(model: torch.nn.Module, inputs: _Inputs) -> Any:
    return torch.jit.script(model)


def _inspect_copy(
    module: Any, inputs: _Inputs, device: torch.device
) -> tuple[torchscript.LoadedScript, Findings]:
    """Inspects a saved and reloaded copy, which is what Triton will load. The probes may change a module's state."""
    saved = io.BytesIO()
    torch.jit.save(module, saved)
    saved.seek(0)
    copy = torch.jit.load(saved)  # type: ignore[no-untyped-call]
    findings = torchscript.inspect(torchscript.LoadedScript(copy, device), (), inputs.examples)
    if findings.naming is Naming.ARGUMENTS:
        ports = (replace(port, name=name) for port, name in zip(findings.inputs, inputs.values, strict=True))
        findings = replace(findings, inputs=tuple(ports))
    return torchscript.LoadedScript(module, device), findings


def _agrees(
    model: torch.nn.Module, inputs: _Inputs, loaded: torchscript.LoadedScript, findings: Findings
) -> bool:
    """Says whether the exported module answers as the original does, on other values and sizes than the examples.

    Tracing keeps only the branch that the examples took, and turns sizes into constants.
    """
    original = Caller(inputs.bound_to(model), loaded.device)
    examples = [replace(e, shape=e.shape or (1,)) for e in inputs.examples]
    shapes = tuple(example.shape for example in examples)
    exported = Subject(torchscript.runner(loaded, findings), examples, (shapes, Style.GIVEN))
    grown = tuple(
        tuple(size + 2 * (stated == VARIABLE) for size, stated in zip(shape, port.shape, strict=True))
        for shape, port in zip(shapes, findings.inputs, strict=True)
    )
    for sizes in (shapes, grown):
        for style in Style:
            values = sample(examples, sizes, style, seed=1)
            for signed in (values, [-array if array.dtype.kind == "f" else array for array in values]):
                scalars = zip(signed, inputs.examples, strict=True)
                try:
                    wanted = _flatten(
                        attempt(original.call, [a if e.shape else a[0, ...] for a, e in scalars])
                    )
                    answer = exported.run(signed)
                except Rejected:
                    continue
                if not exported.same([a.ravel() for a in wanted], [a.ravel() for a in answer]):
                    return False
    return True


def _flatten(value: Any) -> list[Array]:
    if isinstance(value, torch.Tensor):
        return [to_array(value)]
    if isinstance(value, dict | tuple | list):
        return [a for item in (value.values() if isinstance(value, dict) else value) for a in _flatten(item)]
    return []
