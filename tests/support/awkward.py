"""Models that a config copied from their example's shapes would serve wrongly, or not at all."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Optional

import numpy as np
import torch
from torch import Tensor, nn


class Plain(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.layer = nn.Linear(4, 2, dtype=dtype)

    def forward(self, x):
        return self.layer(x)


class MixedTypes(nn.Module):
    def forward(self, keep, count, half, double):
        return ~keep, count + 1, half * 2, double / 3


class Pair(Plain):
    def forward(self, x):
        return self.layer(x), x.sum(1)


class Subtract(nn.Module):
    def forward(self, a, b):
        return a - 2 * b


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 3)

    def forward(self, ids, weights):
        return (self.table(ids) * weights.unsqueeze(2)).sum(1)


class Defaults(nn.Module):
    def forward(self, x, bias: Optional[Tensor] = None, gain: Optional[Tensor] = None, power: int = 2):  # noqa: UP045
        if bias is not None:
            x = x + bias
        if gain is not None:
            x = x * gain
        return x**power


class DictOut(Plain):
    def forward(self, x):
        return {"logits": self.layer(x), 'total "Σ"': x.sum(1, keepdim=True)}


class ListOut(Plain):
    def forward(self, x):
        return [self.layer(x), x * 2]


class Nested(Plain):
    def forward(self, x) -> tuple[Tensor, tuple[Optional[Tensor], list[Tensor]], Optional[Tensor]]:  # noqa: UP045
        return self.layer(x), (x + 1, [x + 2]), None


class DictIn(nn.Module):
    def forward(self, batch: dict[str, Tensor]):
        return batch["left"] - 2 * batch["right"]


class ListIn(nn.Module):
    def forward(self, parts: list[Tensor], state: tuple[Tensor, Tensor]):
        return parts[0] - 2 * parts[1] + 3 * state[0] - 4 * state[1]


class Shout(nn.Module):
    def forward(self, words: list[str]):
        return [word.upper() for word in words]


class Lengths(nn.Module):
    def forward(self, words: list[str]):
        return torch.tensor([len(word) for word in words])


class PerRow(nn.Module):
    def forward(self, x):
        return x * 3


class Centre(nn.Module):
    def forward(self, x):
        return x - x.mean(0, keepdim=True)


class BatchMean(nn.Module):
    def forward(self, x):
        return x.mean(0, keepdim=True)


class ByMaximum(nn.Module):
    def forward(self, x):
        return x / x.abs().max()


class FaintLeak(nn.Module):
    def forward(self, x):
        return x + 1e-5 * x.mean(0, keepdim=True)


class ClipsTheBatch(nn.Module):
    def forward(self, x):
        return x / 2 if bool(x.max() > 50) else x


class BakedView(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1) * 2


class BakedLoop(nn.Module):
    def forward(self, x):
        out = torch.zeros_like(x)
        for row in range(len(x)):
            out[row] = x[row] * 2
        return out


class BakedSteps(nn.Module):
    def forward(self, x):
        return sum(step * x[:, step - 1] for step in range(1, len(x[0]) + 1)).unsqueeze(1)


class Squeeze(nn.Module):
    def forward(self, x):
        return x.sum(1, keepdim=True).squeeze()


class Total(nn.Module):
    def forward(self, x):
        return x.sum()


class Scaled(nn.Module):
    def forward(self, x, factor: float):
        return x * factor


class Positives(nn.Module):
    def forward(self, x):
        return x[x > 0]


class Rows(nn.Module):
    def forward(self, x):
        return list(x.unbind(0))


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout(0.005)  # 32 runs on two values would mostly agree

    def forward(self, x):
        return self.drop(x)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls.add_(1)
        return x + self.calls


class ByBrightest(nn.Module):
    def forward(self, x):
        return x.float() / x.float().max().clamp(min=20)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(1, 2, batch_first=True)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x[..., None], lengths, True, enforce_sorted=False)
        return self.layer(packed)[1][0]


def tensor(name, shape, data_type="FP32", **more):
    return {"name": name, "dataType": data_type, "shape": list(shape), **more}


def floats(*names, width=None):
    def make(random, rows, length):
        return {name: random.standard_normal((rows, width or length)).astype(np.float32) for name in names}

    return make


def mixed(random, rows, length):
    values = random.standard_normal((rows, length)) * 5
    return {
        "keep": values > 0,
        "count": values.astype(np.int64),
        "half": values.astype(np.float16),
        "double": values,
    }


def lookups(random, rows, length):
    return {"ids": random.integers(0, 20, (rows, length)), **floats("weights")(random, rows, length)}


def pixels(random, rows, length):
    return {"x": random.integers(0, 256, (rows, length), np.uint8)}


def padded(random, rows, length):
    return {**floats("x")(random, rows, length), "lengths": random.integers(1, length + 1, rows)}


def words(random, rows, length):
    return {"words": np.array(["w" * random.integers(1, 40) for _ in range(rows)], object)}


@dataclass(frozen=True)
class Case:
    module: Callable[[], nn.Module]
    inputs: Callable
    """Makes inputs of the given rows and length, in the model's own shapes."""
    outputs: tuple[str, ...] = ("output",)
    batched: bool = True
    wrapped: bool = False
    any_rows: bool = True
    any_length: bool = True
    scripted: bool = False
    by_keyword: bool = False
    examples: list = field(default_factory=list)
    pack: Callable = lambda inputs: inputs
    """From flat inputs to forward's keyword arguments."""

    def arguments(self, inputs):
        return self.pack(
            {k: list(v) if v.dtype == object else torch.from_numpy(v) for k, v in inputs.items()}
        )

    def save(self, path):
        """Returns the module that the file was made from."""
        torch.manual_seed(0)
        module = self.module().eval()
        arguments = self.arguments(self.inputs(np.random.default_rng(0), 1, 4))
        if self.scripted:
            exported = torch.jit.script(module)
        elif self.by_keyword:
            exported = torch.jit.trace(module, example_kwarg_inputs=dict(reversed(arguments.items())))
        else:
            exported = torch.jit.trace(module, tuple(arguments.values()), strict=False)
        exported.save(str(path))
        return module


X, FOUR = floats("x"), floats("x", width=4)
TWO = ("output0", "output1")
CASES = {
    "one-tensor": Case(Plain, FOUR, any_length=False),
    "bool-int64-fp16-fp64": Case(MixedTypes, mixed, (*TWO, "output2", "output3")),
    "tuple-with-a-value-a-row": Case(Pair, FOUR, TWO, any_length=False),
    "examples-in-another-order": Case(
        Subtract, floats("a", "b"), scripted=True, examples=[tensor("b", (1, 4)), tensor("a", (1, 4))]
    ),
    "traced-by-keyword-in-another-order": Case(Lookup, lookups, by_keyword=True),
    "optional-argument-skipped": Case(
        Defaults,
        floats("x", "gain"),
        wrapped=True,
        scripted=True,
        examples=[tensor("gain", (1, 4)), tensor("x", (1, 4))],
    ),
    "dict-output": Case(DictOut, FOUR, ("logits", 'total "Σ"'), wrapped=True, any_length=False),
    "list-output": Case(ListOut, FOUR, TWO, wrapped=True, any_length=False),
    "nested-output-with-none": Case(
        Nested,
        FOUR,
        (*TWO, "output2"),
        wrapped=True,
        any_length=False,
        scripted=True,
        examples=[tensor("unnamed", (2, 4))],
    ),
    "dict-input": Case(DictIn, floats("right", "left"), pack=lambda inputs: {"batch": inputs}),
    "list-and-tuple-input": Case(
        ListIn,
        floats("parts_0", "parts_1", "state_0", "state_1"),
        wrapped=True,
        pack=lambda i: {"parts": [i["parts_0"], i["parts_1"]], "state": (i["state_0"], i["state_1"])},
    ),
    "text-output": Case(
        Shout, words, batched=False, scripted=True, examples=[tensor("words", [1], "STRING")]
    ),
    "text-input": Case(Lengths, words, scripted=True, examples=[tensor("words", [1], "BYTES")]),
    "one-value-a-row": Case(PerRow, lambda random, rows, length: {"x": random.standard_normal(rows)}),
    "centred-on-the-batch": Case(Centre, X, batched=False),
    "mean-over-the-batch": Case(BatchMean, X, batched=False),
    "packed-sequence": Case(Packed, padded),
    "batch-baked-into-a-view": Case(BakedView, X, batched=False, any_rows=False),
    "batch-baked-into-a-loop": Case(BakedLoop, X, batched=False, any_rows=False),
    "length-baked-into-a-loop": Case(BakedSteps, X, any_length=False),
    "bare-squeeze": Case(Squeeze, X, wrapped=True),
    "scalar-output": Case(Total, X, batched=False, wrapped=True),
    "scalar-argument": Case(
        Scaled,
        lambda random, rows, length: {**X(random, rows, length), "factor": random.standard_normal(1)},
        batched=False,
        wrapped=True,
        scripted=True,
        examples=[tensor("x", (1, 4)), tensor("factor", (), "FP64")],
        pack=lambda inputs: {"x": inputs["x"], "factor": inputs["factor"].item()},
    ),
    "size-depends-on-values": Case(Positives, X, batched=False),
    "one-output-a-row": Case(
        Rows, X, ("output0",), False, True, any_rows=False, scripted=True, examples=[tensor("x", (1, 4))]
    ),
}

# Harder to notice than "centred-on-the-batch", but served under the same config, so Triton need not load them.
SUBTLE_MIXERS = {
    "divided-by-the-maximum": Case(ByMaximum, X),
    "pixels-divided-by-the-brightest": Case(ByBrightest, pixels),
    "faint-leak": Case(FaintLeak, X),
    "leak-on-large-values": Case(ClipsTheBatch, X, scripted=True, examples=[tensor("x", (1, 4))]),
}


def flatten(answer):
    if isinstance(answer, Tensor):
        return [answer.detach().numpy()]
    if isinstance(answer, list) and isinstance(answer[0], str):
        return [np.array([text.encode() for text in answer], object)]
    items = answer.values() if isinstance(answer, dict) else answer or ()
    return [array for item in items for array in flatten(item)]
