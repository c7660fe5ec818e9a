import subprocess
import sys

import pytest
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st

from tests.support import config_cases as cases
from triton_operator.errors import Reason, StallingError
from triton_operator.limits import Limits
from triton_operator.modelconfig import ModelConfig, edit, from_spec, merge, parse, read_text, render

AUTHORED = """\
# Größe matters.
backend: "python"  # keep
max_batch_size: 8  # tuned
input [
  { name: "x", data_type: TYPE_FP32, dims: [ 4 ] }  # features
]
parameters { key: "a" value { string_value: "1" } }
dynamic_batching { }
parameters { key: "b" value { string_value: "2" } }
# the end"""

fragments = ['"', "'", "\\", "\n", "\r", "\0", "#", "}", "${x}", "\\044", "\ufeff", "\ufffd", "\u2028", "7"]
characters = st.integers(0, 0xFF).map(chr) | st.integers(0xE000, 0x10FFFF).map(chr)
hostile = st.lists(st.sampled_from(fragments) | characters, max_size=6).map("".join)
tensors = st.fixed_dictionaries(
    {"name": hostile.filter(bool)}, optional={"dims": st.lists(st.integers(-1, 2**63 - 1), max_size=3)}
)
slots = st.floats(width=32, allow_nan=False, allow_infinity=False)
overrides = st.fixed_dictionaries(
    {},
    optional={
        "name": hostile,
        "backend": hostile,
        "maxBatchSize": st.integers(0, 9),
        "input": st.lists(tensors, max_size=2, unique_by=lambda tensor: tensor["name"]),
        "parameters": st.dictionaries(hostile, st.fixed_dictionaries({"stringValue": hostile}), max_size=2),
        "sequenceBatching": slots.map(lambda share: {"direct": {"minimumSlotUtilization": share}}),
    },
)


@given(overrides)
def test_rendered_text_stays_text(override):
    config = from_spec(override)
    assert parse(render(config)) == config
    assert text_format.Parse(render(config), ModelConfig()) == config


@given(st.sampled_from([AUTHORED, "", 'max_batch_size:1,name:"a"backend:"b";input{}input<>']), overrides)
def test_edited_text_parses_to_what_was_wanted(text, override):
    for wanted in (merge(parse(text), override), from_spec(override)):
        edited = edit(text, wanted)
        assert parse(edited) == wanted
        assert edit(edited, wanted) == edited


@given(overrides)
def test_merging_twice_equals_merging_once_and_leaves_the_base_alone(override):
    base = parse(AUTHORED)
    merged = merge(base, override)
    assert merge(merged, override) == merged
    assert base == parse(AUTHORED)


@given(st.integers(0, len(AUTHORED)), st.integers(0, 9), hostile)
def test_damaged_text_is_read_as_protobuf_reads_it_or_refused_with_a_line(start, length, insert):
    text = AUTHORED[:start] + insert.replace("\r", "").replace("\ufeff", "") + AUTHORED[start + length :]
    try:
        config = parse(text)
    except StallingError:
        with pytest.raises(StallingError, match=r"^config.pbtxt:\d+: "):
            parse(text)
    else:
        assert config == text_format.Parse(text, ModelConfig())


def test_rendering_does_not_depend_on_the_order_of_keys():
    tags = {letter: letter for letter in "abcdefgh"}
    backwards = dict(reversed(tags.items()))
    assert render(from_spec({"metricTags": tags})) == render(from_spec({"metricTags": backwards}))


def test_an_edit_keeps_the_authors_text_around_what_changed():
    wanted = merge(parse(AUTHORED), {"name": "m", "maxBatchSize": 4})
    assert edit(AUTHORED, wanted) == AUTHORED.replace("size: 8", "size: 4") + '\nname: "m"\n'
    assert edit(AUTHORED, parse(AUTHORED)) == AUTHORED


@pytest.mark.parametrize(("text", "cause"), cases.UNPARSABLE.values(), ids=cases.UNPARSABLE)
def test_a_mistake_is_refused_with_its_line_and_cause(text, cause):
    with pytest.raises(StallingError, match=r"^m/config.pbtxt:5: ") as refusal:
        parse(text, "m/config.pbtxt")
    assert cause in refusal.value.message
    assert refusal.value.reason == Reason.INVALID_CONFIG


def test_a_placeholder_in_quotes_is_refused_unless_allowed_or_in_a_parameter():
    text = cases.model('default_model_filename: "${file}"')
    with pytest.raises(StallingError, match=r":5: the placeholder \$\{file\}"):
        parse(text)
    assert parse(text, allow_placeholders=True).default_model_filename == "${file}"
    assert parse(cases.parameter('"/engines/" "${dir}"')).parameters["k"].string_value == "/engines/${dir}"


@pytest.mark.parametrize(
    "text", ["input {" * 10_000, "max_batch_size: " + "9" * 10_000, "x" * 10_000 + ": 1"]
)
def test_absurd_text_gets_a_short_refusal(text):
    with pytest.raises(StallingError) as refusal:
        parse(text)
    assert len(refusal.value.message) < 600


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_saved_on_windows_gives_the_same_config(tmp_path, encoding, newline):
    path = tmp_path / "config.pbtxt"
    path.write_text(AUTHORED, encoding=encoding, newline=newline)
    text = read_text(path, Limits())
    assert parse(text) == parse(AUTHORED)
    assert text.splitlines(keepends=True)[1:] == AUTHORED.splitlines(keepends=True)[1:]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_a_value_in_another_encoding_is_refused_rather_than_garbled(tmp_path, encoding):
    path = tmp_path / "config.pbtxt"
    path.write_text('name: "größe"', encoding=encoding)
    with pytest.raises(StallingError, match=r":1: .*save the file as UTF-8"):
        parse(read_text(path, Limits()))


def test_an_oversized_file_is_refused_with_the_flag(tmp_path):
    path = tmp_path / "config.pbtxt"
    path.write_text("#" * 11)
    assert read_text(path, Limits(max_config_bytes=11)) == "#" * 11
    with pytest.raises(StallingError, match="--max-config-bytes") as refusal:
        read_text(path, Limits(max_config_bytes=10))
    assert refusal.value.reason == Reason.LIMIT_EXCEEDED


OURS = "from triton_operator.modelconfig import ModelConfig"
LIGHT = "assert not {'numpy', 'grpc', 'tritonclient.grpc'} & set(sys.modules)"
THEIRS = "from tritonclient.grpc import model_config_pb2"


@pytest.mark.parametrize("steps", [(OURS, LIGHT, THEIRS), (THEIRS, OURS)], ids=["after", "before"])
def test_tritonclient_can_be_imported_alongside(steps):
    script = ["import sys", *steps, "assert model_config_pb2.ModelConfig is ModelConfig"]
    assert subprocess.run([sys.executable, "-c", "\n".join(script)], check=False).returncode == 0
