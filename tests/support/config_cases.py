"""Configs with the verdict that Triton gives them. The integration tests hold a real server to it."""

BACKEND = 'backend: "idle"\n'
INPUT = 'input { name: "x" data_type: TYPE_FP32 dims: [4] }\n'
OUTPUT = 'output { name: "y" data_type: TYPE_FP32 dims: [4] }\n'
START = '{ name: "START" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } }'
STATE = 'input_name: "s" output_name: "t" data_type: TYPE_FP32 dims: [-1]'
ZEROS = 'initial_state { name: "i" data_type: TYPE_FP32 dims: [2] zero_data: true }'


def model(extra="", batch=8):
    """`extra` is line 5."""
    return f"{BACKEND}max_batch_size: {batch}\n{INPUT}{OUTPUT}{extra}\n"


def tensor(fields, role="input", batch=8):
    return model(f'{role} {{ name: "z" data_type: TYPE_FP32 {fields} }}', batch)


def parameter(literal):
    return model(f'parameters {{ key: "k" value {{ string_value: {literal} }} }}')


def control(fields):
    return model(f'sequence_batching {{ control_input {{ name: "c" control {{ {fields} }} }} }}')


def state(initial):
    return model(f"sequence_batching {{ state {{ {STATE} {initial} }} }}")


def step(inputs, outputs, name="member"):
    maps = [f'input_map {{ key: "{key}" value: "{value}" }}' for key, value in inputs.items()]
    maps += [f'output_map {{ key: "{key}" value: "{value}" }}' for key, value in outputs.items()]
    return f'step {{ model_name: "{name}" model_version: -1 {" ".join(maps)} }}'


def ensemble(*steps, extra="", batch=8):
    """The steps and `extra` are line 5."""
    scheduling = f"ensemble_scheduling {{ {' '.join(steps)} }} {extra}"
    return model(scheduling, batch).replace(BACKEND, 'platform: "ensemble"\n', 1)


DIRECT = step({"x": "x"}, {"y": "y"})
FIRST, SECOND = step({"x": "x"}, {"y": "t"}), step({"x": "t"}, {"y": "y"})

ACCEPTED = {
    "plain": model(),
    "unbatched": model(batch=0),
    "angle brackets and separators": model("dynamic_batching: < preferred_batch_size: 2; >,"),
    "empty lists": model("instance_group [] dynamic_batching { preferred_batch_size: [] }"),
    "hex and octal": tensor("dims: [0x10, 010] reshape { shape: 128 }"),
    "space after a minus": tensor("dims: [- 1]"),
    "short booleans": tensor("dims: 1 optional: t allow_ragged_batch: 0"),
    "enum by number": model("instance_group { kind: 2 }"),
    "float suffix": model("sequence_batching { direct { minimum_slot_utilization: .5f } }"),
    "zero set again": model("max_batch_size: 4", batch=0),
    "joined strings": parameter("'a' \"b\""),
    "escapes": parameter(r'"\?\x41\101\u00e9\U0001F600\ud83d\ude00\n\\d"'),
    "placeholder in a comment": model("# ${later} größe"),
    "model directory variable": parameter('"$$TRITON_MODEL_DIRECTORY/env.tar.gz"'),
    "reshape around a variable axis": tensor("dims: [2, 4, -1, 6] reshape { shape: [8, -1, 1, 6] }"),
    "reshape to a scalar": tensor("dims: [1] reshape {}"),
    "image": tensor("format: FORMAT_NCHW dims: [3, 8, 8]"),
    "priorities": model("dynamic_batching { priority_levels: 2 default_priority_level: 2 }"),
    "order with an unused DELAY": model(
        "dynamic_batching { preserve_ordering: true default_queue_policy { timeout_action: DELAY } }"
    ),
    "sequence controls": model(f"sequence_batching {{ control_input {START} }}"),
    "correlation id": control("kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING"),
    "initial state": state(ZEROS),
    "any platform for a custom backend": model('platform: "mine"'),
    "empty version policy": model("version_policy {}"),
    "ensemble": ensemble(DIRECT),
    "ensemble with steps out of order": ensemble(SECOND, FIRST),
}

# name: (config whose mistake is on line 5, part of the message)
UNPARSABLE = {
    "misspelt field": (model("dynamic_batchng {}"), "did you mean dynamic_batching?"),
    "camelCase": (model("dynamicBatching {}"), "did you mean dynamic_batching?"),
    "set twice": (model("max_batch_size: 4"), "set twice"),
    "block set twice": (model("dynamic_batching {} dynamic_batching {}"), "set twice"),
    "two schedulers": (model("dynamic_batching {} sequence_batching {}"), "combined with dynamic_batching"),
    "list for one block": (model("dynamic_batching [{}]"), "not a list"),
    "scalar for a block": (model("dynamic_batching: true"), "expected a block"),
    "no colon": (tensor("dims [1]"), "needs a ':'"),
    "trailing comma": (tensor("dims: [1,]"), "expected a value for dims"),
    "missing comma": (tensor("dims: [1 2]"), "expected ',' or ']'"),
    "underscore in a number": (tensor("dims: [1_000]"), "whole number"),
    "binary number": (tensor("dims: [0b1]"), "whole number"),
    "bad octal": (tensor("dims: [08]"), "whole number"),
    "plus sign": (tensor("dims: [+1]"), "unexpected character '+'"),
    "fraction": (tensor("dims: [1.0]"), "whole number"),
    "quoted number": (tensor('dims: ["1"]'), "whole number"),
    "overflow": (model("instance_group { count: 2147483648 }"), "to 2147483647"),
    "negative unsigned": (model("dynamic_batching { priority_levels: -1 }"), "from 0 to"),
    "unknown enum": (model("instance_group { kind: CPU }"), "KIND_CPU"),
    "quoted enum": (model('instance_group { kind: "KIND_CPU" }'), "one of KIND_AUTO"),
    "upper-case boolean": (tensor("dims: 1 optional: TRUE"), "true or false"),
    "unquoted text": (parameter("word"), "text in quotes"),
    "unknown escape": (parameter(r'"C:\data"'), r"\d is not an escape"),
    "open quote": (parameter('"a'), "quote is not closed"),
    "curly quotes": (parameter("\u201ca\u201d"), r"\u201c"),
    "no-break space": (model("dynamic_batching\u00a0{}"), r"\xa0"),
    "slash comment": (model("// note"), "comments start with #"),
    "open block": (model("dynamic_batching {"), "'}' to close line 5"),
    "mismatched block": (model("dynamic_batching { >"), "'}' to close line 5"),
    "extra brace": (model("}"), "expected a field name"),
    "placeholder": (model("instance_group { count: ${count} }"), "${count} is not filled in"),
}

INVALID = {
    "no name": (model("input { data_type: TYPE_FP32 dims: 1 }"), "needs name"),
    "zero dim": (tensor("dims: [2, 0]"), "sizes of 1 or more"),
    "negative dim": (tensor("dims: [-2]", "output"), "sizes of 1 or more"),
    "zero in reshape": (tensor("dims: 1 reshape { shape: 0 }"), "sizes of 1 or more"),
    "reshape count": (tensor("dims: [6] reshape { shape: [2, 2] }"), "as many elements"),
    "reshape loses an axis": (tensor("dims: [2, -1] reshape { shape: [2] }"), "as many variable axes"),
    "reshape across an axis": (tensor("dims: [2, -1] reshape { shape: [-1, 2] }"), "on each side"),
    "unbatched scalar": (tensor("dims: 1 reshape {}", batch=0), "max_batch_size above 0"),
    "flat image": (tensor("format: FORMAT_NHWC dims: [8, 8]"), "exactly 3 dims"),
    "shape tensor": (tensor("dims: 1 is_shape_tensor: true"), "only TensorRT"),
    "preferred size too large": (model("dynamic_batching { preferred_batch_size: 9 }"), "9 is not between"),
    "preferred size zero": (model("sequence_batching { oldest { preferred_batch_size: 0 } }"), "0 is not"),
    "no default priority": (model("dynamic_batching { priority_levels: 2 }"), "default_priority_level"),
    "policy for no level": (
        model(
            "dynamic_batching { priority_levels: 1 default_priority_level: 1 "
            "priority_queue_policy { key: 2 } }"
        ),
        "level 2 is not between",
    ),
    "order with priorities": (
        model("dynamic_batching { preserve_ordering: true priority_levels: 2 default_priority_level: 1 }"),
        "several priority_levels",
    ),
    "order with DELAY": (
        model(
            "dynamic_batching { preserve_ordering: true "
            "default_queue_policy { timeout_action: DELAY default_timeout_microseconds: 1 } }"
        ),
        "DELAY",
    ),
    "slot utilization": (model("sequence_batching { direct { minimum_slot_utilization: 2 } }"), "0 and 1"),
    "control twice": (
        model(f"sequence_batching {{ control_input [{START}, {START.replace('START', 'AGAIN', 1)}] }}"),
        "given twice",
    ),
    "control without values": (control("kind: CONTROL_SEQUENCE_END"), "exactly one of"),
    "control with one value": (control("kind: CONTROL_SEQUENCE_END fp32_false_true: 1"), "two values"),
    "float correlation id": (control("kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_FP32"), "TYPE_UINT64"),
    "cached sequence": (model("sequence_batching {} response_cache { enable: true }"), "sequence_batching"),
    "cached stream": (
        model("model_transaction_policy { decoupled: true } response_cache { enable: true }"),
        "decoupled",
    ),
    "GPUs for a CPU": (model("instance_group { kind: KIND_CPU gpus: 0 }"), "cannot list GPUs"),
    "negative GPU": (model("instance_group { gpus: -1 }"), "numbered from 0"),
    "profile": (model('instance_group { profile: "0" }'), "only TensorRT"),
    "batch input without a source": (model("batch_input { data_type: TYPE_FP32 }"), "exactly one input"),
    "batch input type": (model('batch_input { source_input: "x" data_type: TYPE_INT8 }'), "TYPE_INT32 or"),
    "batch output source": (model('batch_output { source_input: "q" }'), "'q' is not an input"),
    "batch output target": (model('batch_output { source_input: "x" target_name: "q" }'), "not an output"),
    "no version": (model("version_policy { latest {} }"), "serves no version"),
    "steps without the platform": (model(f"ensemble_scheduling {{ {DIRECT} }}"), "needs platform"),
    "ensemble without steps": (ensemble(), "at least one step"),
    "ensemble with a backend": (ensemble(DIRECT, extra=BACKEND), "an ensemble cannot have"),
    "ensemble with instances": (ensemble(DIRECT, extra="instance_group {}"), "an ensemble cannot have"),
    "step without inputs": (ensemble(step({}, {"y": "y"})), "needs input_map"),
    "tensor from nowhere": (ensemble(FIRST, step({"x": "u"}, {"y": "y"})), "'u' is no input"),
    "tensor to nowhere": (ensemble(DIRECT, FIRST), "no step reads it"),
    "tensor written twice": (ensemble(DIRECT, DIRECT), "written twice"),
    "cycle": (
        ensemble(DIRECT, step({"x": "a"}, {"y": "b"}), step({"x": "b"}, {"y": "a"})),
        "no step that can",
    ),
    "unused input": (ensemble(DIRECT, extra=INPUT.replace('"x"', '"z"')), "no step reads 'z'"),
    "unwritten output": (ensemble(DIRECT, extra=OUTPUT.replace('"y"', '"z"')), "no step writes 'z'"),
}

# Triton refuses these too, but about every second time it crashes in doing so. No test sends them to it.
CRASHING = {
    "initial state of another type": (
        state('initial_state { name: "i" data_type: TYPE_INT32 dims: [2] zero_data: true }'),
        "same data_type",
    ),
    "initial state of any size": (
        state('initial_state { name: "i" data_type: TYPE_FP32 dims: [-1] zero_data: true }'),
        "fixed dims",
    ),
    "initial state without a name": (
        state("initial_state { data_type: TYPE_FP32 dims: [2] zero_data: true }"),
        "needs a name",
    ),
    "initial state without data": (
        state('initial_state { name: "i" data_type: TYPE_FP32 dims: [2] }'),
        "zero_data or data_file",
    ),
    "two states of one name": (state(f"{ZEROS} }} state {{ {STATE} {ZEROS}"), "names two states"),
}

MEMBERS = {
    "member": model(),
    "whole": model(batch=0).replace("[4]", "[-1, 4]"),
    "any-length": model().replace("[4]", "[-1]"),
    "longer": model().replace("[4]", "[5]"),
    "integer": model().replace("FP32", "INT32"),
    "small": model(batch=2),
    "two-inputs": tensor("dims: [4]"),
    "optional": tensor("dims: [4] optional: true"),
    "stream": model("model_transaction_policy { decoupled: true }"),
}


def through(name):
    return ensemble(step({"x": "x"}, {"y": "y"}, name))


# name: (ensemble of MEMBERS, part of the message or None if it fits)
WIRINGS = {
    "unbatched member": (through("whole"), None),
    "variable member": (through("any-length"), None),
    "optional input left out": (through("optional"), None),
    "one stream": (ensemble(step({"x": "x"}, {"y": "t"}, "stream"), SECOND), None),
    "other shape": (through("longer"), "FP32 [-1, 4] as the ensemble's input, but FP32 [-1, 5]"),
    "other type": (through("integer"), "INT32 [-1, 4] as input 'x' of 'integer'"),
    "smaller batches": (through("small"), "'small' allows 2"),
    "required input left out": (through("two-inputs"), "input 'z' of 'two-inputs' is required"),
    "unknown input": (ensemble(step({"x": "x", "q": "x"}, {"y": "y"})), "no input 'q', only x"),
    "unknown output": (ensemble(step({"x": "x"}, {"q": "y"})), "no output 'q', only y"),
    "joined streams": (
        ensemble(
            step({"x": "x"}, {"y": "t"}, "stream"), step({"x": "x", "z": "t"}, {"y": "y"}, "two-inputs")
        ),
        "'two-inputs' joins a decoupled model's responses",
    ),
}
