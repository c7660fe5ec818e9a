import pytest

from tests.support import config_cases as cases
from triton_operator.errors import StallingError
from triton_operator.modelconfig import (
    Signature,
    TensorSignature,
    breaking_change,
    check_wiring,
    merge,
    parse,
    signature_of,
    validate,
)

INVALID = cases.INVALID | cases.CRASHING
MEMBERS = {name: parse(text) for name, text in cases.MEMBERS.items()}


def refusal_of(config, text=None):
    try:
        validate(config, text=text)
    except StallingError as error:
        return error.message
    return None


@pytest.mark.parametrize("text", cases.ACCEPTED.values(), ids=cases.ACCEPTED)
def test_a_valid_config_is_accepted(text):
    assert refusal_of(parse(text), text) is None


@pytest.mark.parametrize(("text", "cause"), INVALID.values(), ids=INVALID)
def test_an_invalid_config_is_refused_with_its_line_and_cause(text, cause):
    lines = refusal_of(parse(text), text).splitlines()
    assert any(line.startswith("config.pbtxt:5: ") and cause in line for line in lines), lines


@pytest.mark.parametrize(
    "text",
    [
        "",
        'backend: "onnxruntime" max_batch_size: 4',
        'backend: "python" input { name: "x" }',
        'backend: "dali" input { name: "x" }',
        'platform: "tensorrt_plan" input { name: "x" is_shape_tensor: true } instance_group { profile: "0" }',
        'platform: "pytorch_libtorch" backend: "pytorch" instance_group { kind: KIND_GPU gpus: [3] }',
    ],
)
def test_what_the_server_may_fill_in_or_have_is_accepted(text):
    assert refusal_of(parse(text)) is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('platform: "onnx"', "'onnx' is unknown"),
        ('platform: "tensorrt_plan" backend: "pytorch"', "does not belong to backend 'pytorch'"),
        ('platform: "ensemble"', "needs ensemble_scheduling"),
        ("max_batch_size: -1", "max_batch_size: must be 0"),
        ('backend: "onnxruntime" input { name: "x" }', "'x' needs dims"),
        ('platform: "pytorch_libtorch" output { name: "y" dims: 1 }', "'y' needs data_type"),
        ('backend: "tensorrt" instance_group { profile: "fast" }', "numbers of profiles"),
        ('input [{ name: "x" }, { name: "x" }]', "'x' is listed twice"),
        ('output { name: "y" label_filename: "a/../../b" }', "inside the model's folder"),
        ("model_metrics { metric_control {} }", "needs metric_identifier.family"),
        ('name: "member"\n' + cases.ensemble(cases.DIRECT), "its own member"),
    ],
)
def test_other_mistakes_are_refused(text, cause):
    assert cause in refusal_of(parse(text))


def test_the_line_is_that_of_the_field_and_is_left_out_for_a_merged_one():
    text = 'input [\n{ name: "a" dims: 1 },\n{ name: "b"\n dims: 0 }\n]'
    config = merge(parse(text), {"input": [{"name": "a", "dims": [0]}, {"name": "c", "dims": [0]}]})
    assert [line.partition(".dims")[0] for line in refusal_of(config, text).splitlines()] == [
        "config.pbtxt: input[0]",
        "config.pbtxt:4: input[1]",
        "config.pbtxt: input[2]",
    ]


@pytest.mark.parametrize(("text", "cause"), [w for w in cases.WIRINGS.values() if w[1]])
def test_an_ensemble_that_does_not_fit_its_members_is_refused(text, cause):
    with pytest.raises(StallingError) as refusal:
        check_wiring(parse(text), MEMBERS)
    assert cause in refusal.value.message


def test_only_the_stated_part_of_a_members_signature_is_checked():
    config = parse(cases.through("member"))
    for partial in ("", cases.INPUT, 'input { name: "x" } output { name: "y" }'):
        check_wiring(config, {"member": parse(partial)})
    with pytest.raises(StallingError, match="INT32"):
        check_wiring(config, {"member": parse(cases.INPUT.replace("FP32", "INT32"))})


def test_a_signature_has_whole_shapes():
    assert signature_of(MEMBERS["optional"]) == Signature(
        (TensorSignature("x", "FP32", (-1, 4)), TensorSignature("z", "FP32", (-1, 4), optional=True)),
        (TensorSignature("y", "FP32", (-1, 4)),),
        8,
    )


def shaped(inputs, outputs, batch=0):
    return cases.model(batch=batch).replace("[4]", inputs, 1).replace("[4] }\n\n", outputs + " }")


PLAIN = cases.model()
CHANGES = {
    "nothing": (PLAIN, PLAIN, None),
    "added output": (PLAIN, cases.tensor("dims: 1", "output"), None),
    "added optional input": (PLAIN, cases.MEMBERS["optional"], None),
    "widened input and output": (PLAIN, cases.MEMBERS["any-length"], None),
    "larger batches": (cases.MEMBERS["small"], PLAIN, None),
    "batching turned on": (cases.MEMBERS["whole"], PLAIN, None),
    "batching turned off": (PLAIN, cases.MEMBERS["whole"], None),
    "one row to batches": (shaped("[1, 4]", "[1, 4]"), PLAIN, None),
    "to auto-complete": (PLAIN, cases.INPUT, None),
    "from auto-complete": ('input { name: "q" } output { name: "r" }', PLAIN, None),
    "renamed input": (PLAIN, PLAIN.replace('"x"', '"q"'), "input 'x' is removed or renamed"),
    "removed output": (cases.tensor("dims: 1", "output"), PLAIN, "output 'z' is removed"),
    "removed optional input": (cases.MEMBERS["optional"], PLAIN, "input 'z' is removed"),
    "retyped": (PLAIN, cases.MEMBERS["integer"], "output 'y' changes from FP32 to INT32"),
    "narrowed input": (
        cases.MEMBERS["any-length"],
        PLAIN,
        "input 'x' changes shape from [-1, -1] to [-1, 4]",
    ),
    "lost batch axis": (PLAIN, cases.model(batch=0), "from [-1, 4] to [4]"),
    "new required input": (PLAIN, cases.MEMBERS["two-inputs"], "input 'z' is newly required"),
    "no longer optional": (cases.MEMBERS["optional"], cases.MEMBERS["two-inputs"], "newly required"),
    "other output shape": (PLAIN, shaped("[4]", "[5]", 8), "output 'y' changes shape"),
    "output alone becomes variable": (PLAIN, shaped("[4]", "[-1]", 8), "output 'y' changes shape"),
    "smaller batches": (PLAIN, cases.MEMBERS["small"], "falls from 8 to 2"),
    "more rows than a batch": (shaped("[9, 4]", "[9, 4]"), PLAIN, "requests have 9 rows"),
}


@pytest.mark.parametrize(("old", "new", "cause"), CHANGES.values(), ids=CHANGES)
def test_a_change_is_breaking_if_existing_clients_would_notice(old, new, cause):
    verdict = breaking_change(signature_of(parse(old)), signature_of(parse(new)))
    assert cause in verdict if cause else verdict is None
