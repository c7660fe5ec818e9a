"""A real Triton gives every config the verdict that modelconfig gives it."""

import shutil
import subprocess

import pytest

from dev.triton import InferenceError, Triton
from tests.support import config_cases as cases
from triton_operator.errors import StallingError
from triton_operator.modelconfig import (
    check_wiring,
    from_spec,
    merge,
    parse,
    render,
    served_versions,
    validate,
)

# It loads at once and has no opinion of its own, so every verdict is the server's.
IDLE_BACKEND = "void* TRITONBACKEND_ModelInstanceExecute(void* i, void** r, unsigned n) { return 0; }"
CONFIGS = cases.ACCEPTED | {
    name: text for name, (text, _) in (cases.UNPARSABLE | cases.INVALID | cases.WIRINGS).items()
}


@pytest.fixture(scope="module")
def load(needs_triton, tmp_path_factory):
    """Loads a config, and gives the server's view of it and the versions that it serves."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("verdicts")
    library = folder / "libtriton_idle.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=IDLE_BACKEND.encode(), check=True
    )
    with Triton(folder / "repository", folder) as triton:

        def load(text, name=None, versions=(1,)):
            name = name or f"m{len(list(triton.repository.iterdir()))}"
            for version in versions:
                (triton.repository / name / str(version)).mkdir(parents=True)
            shutil.copy(library, triton.repository / name)
            (triton.repository / name / "config.pbtxt").write_text(text, encoding="utf-8")
            try:
                triton.load(name)
            except InferenceError:
                assert triton.alive
                return None, set()
            ready = [row for row in triton.index() if row["name"] == name and row.get("state") == "READY"]
            return ready and triton.config(name), {int(row["version"]) for row in ready}

        for name, text in cases.MEMBERS.items():
            assert load(text, name)[0]
        yield load


def is_accepted(text):
    try:
        config = parse(text)
        validate(config)
        check_wiring(config, {name: parse(member) for name, member in cases.MEMBERS.items()})
    except StallingError:
        return False
    return True


def test_triton_serves_exactly_the_configs_that_are_accepted(load):
    ours = {name: is_accepted(text) for name, text in CONFIGS.items()}
    assert ours == {name: bool(load(text)[0]) for name, text in CONFIGS.items()}
    assert set(ours.values()) == {True, False}


def test_triton_reads_escapes_as_parse_does(load):
    text = cases.ACCEPTED["escapes"]
    assert load(text)[0]["parameters"]["k"]["string_value"] == parse(text).parameters["k"].string_value


def test_triton_reads_rendered_text_back_unchanged(load):
    text = "\" } } max_batch_size: 1 # ' \\ \n\r\t\x7f ${name} é \u2028 \ufffd 😀"
    served, _ = load(render(merge(parse(cases.model()), {"parameters": {text: {"stringValue": text}}})))
    assert served["parameters"] == {text: {"string_value": text}}
    assert served["max_batch_size"] == 8


@pytest.mark.parametrize(
    "policy", [None, {}, {"all": {}}, {"latest": {"numVersions": 2}}, {"specific": {"versions": [1, 9]}}]
)
def test_triton_serves_the_versions_that_the_policy_is_said_to_select(load, policy):
    override = {"versionPolicy": policy}
    _, served = load(render(merge(parse(cases.model()), override)), versions=(1, 9, 10))
    assert served == served_versions(from_spec(override), (1, 9, 10))
