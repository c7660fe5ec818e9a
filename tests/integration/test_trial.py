"""A change is proven under a name that no client uses."""

import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from dev.backends import custom
from dev.process import wait_until
from dev.samples import (
    FAIL_ON_LOAD,
    ask,
    ensemble_around,
    expecting,
    offset,
    python_scaler,
    torchscript_scaler,
)
from tests.support.awkward import CASES
from tests.support.examining import onnx_model
from tests.support.models import (
    contents,
    leftovers,
    message,
    reason,
    snapshot,
    trials,
    versions_on_disk,
    waits_for,
)
from tests.support.pipeline import triton_of_pipeline
from tests.support.replicas import scaler
from triton_operator.modelconfig import parse

triton = triton_of_pipeline()


def npz(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def put_module(pipeline, key, module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    pipeline.bucket.put(key, file.getvalue())
    return pipeline.bucket.uri(key)


REFUSED = {
    "a wrong version": (2, {}, {"tests": expecting(1)}, "TestFailed", "has 2.0 at index 0, expected 1"),
    "a wrong config": (1, {}, {"tests": expecting(1), "config": offset(5)}, "TestFailed", "has 6.0"),
    "a wrong replacement": (2, {}, {"tests": expecting(1), "version": 1}, "TestFailed", "has 2.0"),
    "a version that does not load": (2, {"on_load": FAIL_ON_LOAD}, {}, "LoadFailed", "weights are no good"),
    "a config that does not load": (1, {}, {"config": offset("x")}, "LoadFailed", "could not convert"),
    "NaN": ("float('nan')", {}, {}, "TrialFailed", "add Finite to spec.skipChecks"),
    "an error for each request": ("undefined", {}, {}, "TrialFailed", "The served version answered it"),
    "another type": ("__import__('numpy').ones(3)", {}, {}, "TrialFailed", "is FP64 [1, 3], not FP32 [1, 3]"),
    "one row only": (
        "x.reshape(1, 3)",
        {},
        {},
        "TrialFailed",
        "x FP32 [3, 3] to version 2 of made-up values fails",
    ),
}


@pytest.mark.slow
def test_no_client_sees_a_refused_change_and_nothing_is_reloaded(pipeline, triton):
    pipeline.publish("m", scaler(pipeline, 1))
    before = snapshot(pipeline.repository / "m")
    for kind, (factor, options, spec, expected, cause) in REFUSED.items():
        status = pipeline.apply("m", scaler(pipeline, factor, **options), **spec)
        assert (reason(status, "Stalled"), status.holds("Loaded")) == (expected, True), kind
        assert cause in message(status), kind
        assert ".trial-" not in message(status), kind
        assert (snapshot(pipeline.repository / "m"), leftovers(pipeline.root)) == (before, []), kind
        assert pipeline.again("m") == status, kind
    assert (triton.log().count("loading: m:"), ask(triton, "m")) == (1, 1)
    assert [row["name"] for row in triton.index()] == ["m"]
    assert pipeline.events == ["RolledOut"]


def test_a_trial_copies_no_file_and_a_starting_server_does_not_load_it(
    pipeline, triton, start_triton, tmp_path
):
    diary, gate = tmp_path / "diary", tmp_path / "gate"
    look = (
        "import os, time; inode = os.stat(os.path.dirname(__file__) + '/weights').st_ino\n"
        f"        open({str(diary)!r}, 'a').write(f\"{{args['model_name'][:6]}}:{{inode}} \")\n"
        f"        while 'offset' in parameters and not os.path.exists({str(gate)!r}): time.sleep(0.05)"
    )
    uri = pipeline.upload("m", python_scaler(1, on_load=look) | {"weights": bytes(2 << 20)})
    pipeline.publish("m", uri)
    inode = (pipeline.repository / "m/1/weights").stat().st_ino
    pipeline.restart()
    pipeline.again("m")
    assert diary.read_text().split() == [f".trial:{inode}", f"m:{inode}"]

    update = threading.Thread(target=pipeline.apply, args=("m", uri), kwargs={"config": offset(1)})
    update.start()
    try:
        wait_until(lambda: len(diary.read_text().split()) == 3)
        fresh = start_triton(pipeline.repository)
        assert [row["name"] for row in fresh.index() if "state" in row] == ["m"]
        assert (ask(fresh, "m"), ask(triton, "m")) == (1, 1)
    finally:
        gate.touch()
        update.join()
    assert diary.read_text().split()[2] == f".trial:{inode}"
    assert (ask(triton, "m"), leftovers(pipeline.root)) == (2, [])


def test_a_version_and_its_config_go_in_together(pipeline, triton):
    pipeline.publish("m", scaler(pipeline, 1))
    status = pipeline.publish(
        "m", scaler(pipeline, 2, on_load="assert 'offset' in parameters"), config=offset(10)
    )
    assert (status.versions, ask(triton, "m"), ask(triton, "m", 1)) == ([1, 2], 12, 11)
    assert status.notes[-1] == "Passed a trial on Triton. It answered 2 request(s) of made-up values."


@pytest.mark.slow
def test_an_older_version_that_fails_under_a_new_config_is_never_reloaded(pipeline, triton):
    pipeline.publish("m", scaler(pipeline, 1, on_load="assert 'offset' not in parameters"))
    pipeline.publish("m", scaler(pipeline, 2))
    status = pipeline.apply("m", scaler(pipeline, 2), config=offset(10))
    assert (reason(status), ask(triton, "m", 1)) == ("LoadFailed", 1)
    assert "set retainVersions to 1" in message(status)

    status = pipeline.publish("m", scaler(pipeline, 3), config=offset(10), retainVersions=3)
    assert (status.versions, ask(triton, "m")) == ([2, 3], 13)
    assert "Version 1 fails under this config, and was removed" in status.notes[-1]
    assert "failed to load 'm'" not in triton.log()


@pytest.mark.slow
def test_a_member_that_breaks_an_ensemble_is_refused_until_its_tests_agree(pipeline, triton):
    pipeline.publish("m", scaler(pipeline, 1))
    pipeline.publish("inner", None, config=ensemble_around("m"))
    pipeline.publish("outer", None, config=ensemble_around("inner"), tests=expecting(1))
    pipeline.publish("pinned", None, config=ensemble_around("m", version=1), tests=expecting(1))
    pipeline.restart()

    status = pipeline.apply("m", scaler(pipeline, 2))
    assert (reason(status, "Stalled"), ask(triton, "outer"), leftovers(pipeline.root)) == (
        "TrialFailed",
        1,
        [],
    )
    assert "the ensemble 'outer' (TritonModel default/outer)" in message(status)
    assert "outer" in pipeline.outcome.depends_on
    loads = triton.log().count("loading: ")
    assert (pipeline.again("m"), triton.log().count("loading: ")) == (status, loads)

    assert (
        reason(pipeline.apply("outer", None, config=ensemble_around("inner"), tests=expecting(2)))
        == "TestFailed"
    )
    assert "the ensemble 'outer'" in pipeline.again("m").notes[-1]
    assert pipeline.again("outer").holds("Ready")
    assert (ask(triton, "outer"), ask(triton, "pinned")) == (2, 1)


@pytest.mark.slow
def test_every_version_that_changes_is_asked_also_through_an_ensemble_that_pins_it(pipeline, triton):
    def mirrored(first):
        files = {
            f"{number}/model.py": python_scaler(factor)["model.py"] for number, factor in ((1, first), (2, 2))
        }
        return pipeline.upload("m", files | {"config.pbtxt": python_scaler(1)["config.pbtxt"]})

    pipeline.publish("m", mirrored(1))
    assert "to version 1 of made-up values" in message(
        pipeline.apply("m", mirrored("float('nan')")), "Stalled"
    )
    pipeline.publish("e", None, config=ensemble_around("m", version=1), tests=expecting(1))
    assert "the ensemble 'e'" in message(pipeline.apply("m", mirrored(1), config=offset(5)), "Stalled")
    assert ask(triton, "e") == 1


@pytest.mark.slow
def test_a_refused_edit_of_an_ensemble_and_its_tests_block_no_member_and_no_rollback(pipeline, triton):
    pipeline.publish("m", scaler(pipeline, 1))
    pipeline.publish("e", None, config=ensemble_around("m"), tests=expecting(1))
    for factor, tests in (("1.0", expecting(1, "typo")), ("1.00", [{"name": "t", "file": "typo.npz"}])):
        assert pipeline.apply("e", None, config=ensemble_around("m"), tests=tests).holds("Stalled")
        assert "the ensemble 'e'" in pipeline.publish("m", scaler(pipeline, factor)).notes[-1]

    pipeline.apply("e", None, config=ensemble_around("m"), tests=expecting(2))
    examples = [{"name": "x", "dataType": "FP32", "shape": [1, 4], "data": [1] * 4}]
    pipeline.publish("m", scaler(pipeline, 2))
    pipeline.publish("m", scaler(pipeline, 2), rollbackTo=3, exampleInputs=examples)
    assert ask(triton, "e") == 1


@pytest.mark.slow
def test_made_up_values_suit_a_z_score_and_a_first_version_may_reject_them(pipeline, triton):
    pipeline.publish("z", scaler(pipeline, "(1 / x.std())"))
    assert (
        "But the request x FP32 [1, 3]" in pipeline.publish("picky", scaler(pipeline, "undefined")).notes[-1]
    )
    assert "NaN or infinity" in message(pipeline.apply("nan", scaler(pipeline, "float('nan')")), "Stalled")


@pytest.mark.slow
def test_a_trial_writes_nothing_into_the_served_version(pipeline, triton):
    write = "import os; open(os.path.dirname(__file__) + '/cache', 'w').write(str(self.offset))"
    pipeline.publish("m", uri := scaler(pipeline, 1, on_load=write), tests=expecting(1))
    before = snapshot(pipeline.repository / "m")
    assert reason(pipeline.apply("m", uri, config=offset(5), tests=expecting(1))) == "TestFailed"
    assert snapshot(pipeline.repository / "m") == before


@pytest.mark.slow
def test_a_new_wiring_of_an_ensemble_is_tried_unseen(pipeline, triton):
    for name, factor in (("one", 1), ("two", 2)):
        pipeline.publish(name, scaler(pipeline, factor))
    pipeline.publish("e", None, config=ensemble_around("one"), tests=expecting(1))
    before = snapshot(pipeline.repository / "e")
    assert (
        reason(pipeline.apply("e", None, config=ensemble_around("two"), tests=expecting(1))) == "TestFailed"
    )
    assert (snapshot(pipeline.repository / "e"), ask(triton, "e")) == (before, 1)


def test_a_build_of_a_custom_backend_is_tried_unseen(pipeline, triton, tmp_path):
    def build(factor):
        library = custom.build(tmp_path / custom.LIBRARY, factor).read_bytes()
        files = {"config.pbtxt": custom.CONFIG.encode(), "1/data": b"", custom.LIBRARY: library}
        files["case.npz"] = npz(INPUT=[1], OUTPUT=[2])
        return pipeline.upload(f"build-{factor}", files)

    tests = [{"name": "doubles", "file": "case.npz"}]
    pipeline.publish("m", build(2), tests=tests)
    assert "has 3.0 at index 0, expected 2" in message(pipeline.apply("m", build(3), tests=tests))
    assert triton.infer("m", {"INPUT": np.ones(1, np.float32)})["OUTPUT"][0] == 2
    assert "Passed a trial" in pipeline.publish("m", build(2), tests=tests, config=offset(1)).notes[-1]


@pytest.mark.slow
def test_served_labels_reach_the_trial_as_files(pipeline, triton):
    """Current releases of Triton refuse a link to them."""
    check = "import os; assert not os.path.islink(args['model_repository'] + '/labels.txt')"
    files = python_scaler(1, on_load=check) | {"labels.txt": b"a\nb\nc\n"}
    files["config.pbtxt"] = files["config.pbtxt"].replace(
        b'"output"', b'"output" label_filename: "labels.txt"'
    )
    pipeline.publish("m", uri := pipeline.upload("m", files))
    assert "Passed a trial" in pipeline.publish("m", uri, config=offset(1)).notes[-1]


class OnlyHere(torch.nn.Module):
    """Differs under inference_mode, which the backend uses and the operator does not, as with another torch."""

    def __init__(self, fails: bool):
        super().__init__()
        self.fails = fails

    def forward(self, x):
        there = x.clone().is_inference()
        assert not (there and self.fails and len(x) > 1), "no kernel for this shape"
        return x * 2 if there and not self.fails else x


@pytest.mark.parametrize(
    ("fails", "cause"),
    [
        (True, "x FP32 [3, 3] to version 1 fails, although it ran in the operator"),
        (False, "gets another answer"),
    ],
)
@pytest.mark.slow
def test_what_only_the_backend_shows_is_found_in_the_trial(pipeline, triton, fails, cause):
    uri = put_module(pipeline, "m.pt", torch.jit.script(OnlyHere(fails)))
    status = pipeline.apply("m", uri, exampleInputs=[{"name": "x", "dataType": "FP32", "shape": [1, 3]}])
    assert (reason(status, "Stalled"), (pipeline.repository / "m").exists()) == ("TrialFailed", False)
    assert cause in message(status)


@pytest.mark.slow
def test_a_proven_model_is_warmed_up_and_takes_large_requests(pipeline, triton, tmp_path):
    onnx_model()(tmp_path / "model.onnx")
    uri = pipeline.upload("m", {"model.onnx": (tmp_path / "model.onnx").read_bytes()})
    status = pipeline.publish("m", uri)
    assert "It answered 2 request(s) as it did in the operator" in status.notes[-1]
    assert [sample["name"] for sample in triton.config("m")["model_warmup"]] == ["triton-operator"]
    assert triton.infer("m", {"x": np.ones((100, 4), np.float32)})["y"].tolist() == [[12, 16]] * 100

    before, loads = snapshot(pipeline.repository / "m"), triton.log().count("loading: ")
    for spec in ({"allowBreakingChanges": True}, {"skipChecks": ["Trial"]}):
        pipeline.publish("m", uri, **spec)
    assert (snapshot(pipeline.repository / "m"), triton.log().count("loading: ")) == (before, loads)

    pipeline.publish("m", uri, deletionPolicy="Retain")
    pipeline.delete("m")
    pipeline.publish("m", uri)
    assert snapshot(pipeline.repository / "m") == before

    pipeline.publish("m", uri, config={"modelWarmup": []})
    assert triton.config("m")["model_warmup"] == []


@pytest.mark.slow
def test_a_bundled_config_gets_a_warm_up_but_no_reload_for_it(pipeline, triton):
    config = python_scaler(1)["config.pbtxt"].replace(b'backend: "python"', b"# mine")
    uri = pipeline.upload("m", {"config.pbtxt": config, "model.pt": torchscript_scaler(1)})
    pipeline.publish("m", uri, skipChecks=["Trial"])
    before = snapshot(pipeline.repository)
    pipeline.publish("m", uri)
    assert snapshot(pipeline.repository) == before

    pipeline.bucket.put("m/model.pt", torchscript_scaler(2))
    pipeline.publish("m", uri)
    assert (len(triton.config("m")["model_warmup"]), ask(triton, "m")) == (1, 2)
    assert "# mine" in (pipeline.repository / "m/config.pbtxt").read_text()
    loads = triton.log().count("loading: .trial")
    pipeline.publish("m", uri, retainVersions=3)
    assert (len(triton.config("m")["model_warmup"]), triton.log().count("loading: .trial")) == (1, loads)


@pytest.mark.slow
def test_every_awkward_model_passes_its_trial_and_its_warm_up(pipeline, triton, tmp_path):
    for name, case in CASES.items():
        case.save(tmp_path / "upload")
        pipeline.bucket.put(name, tmp_path / "upload")
        pipeline.declare(name, pipeline.bucket.uri(name), exampleInputs=case.examples)

    def publish(name):
        status = pipeline.again(name)
        assert "as it did in the operator" in (status.notes or [message(status)])[-1], name
        takes_text = any(each.data_type == "BYTES" for each in status.signature.inputs)
        takes_zeros = not takes_text and name != "packed-sequence"  # whose lengths may not be 0
        assert len(triton.config(name)["model_warmup"]) == takes_zeros, name
        triton.unload(name)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(publish, CASES))


class NoZerosThere(torch.nn.Module):
    def forward(self, x):
        assert not (x.clone().is_inference() and bool((x == 0).all())), "zeros"
        return x


@pytest.mark.slow
def test_no_warm_up_is_written_that_triton_would_fail(pipeline, triton):
    uri = put_module(pipeline, "m.pt", torch.jit.script(NoZerosThere()))
    pipeline.publish("m", uri, exampleInputs=[{"name": "x", "dataType": "FP32", "shape": [1, 3]}])
    assert not parse((pipeline.repository / "m/config.pbtxt").read_text()).model_warmup


@pytest.mark.slow
def test_the_status_says_why_there_was_no_trial(pipeline, start_triton):
    def note(factor, **spec):
        return pipeline.publish("m", scaler(pipeline, factor), **spec).notes[-1]

    assert note(1) == "Published without a trial, because no Triton is configured."
    pipeline.serve_with(start_triton(pipeline.repository))
    assert note(2, skipChecks=["Trial"]).endswith("because spec.skipChecks has Trial.")
    pipeline.serve_with(start_triton(pipeline.repository, "poll"))
    assert "does not run with --model-control-mode=explicit" in note(4)


@pytest.mark.slow
def test_a_change_waits_in_staging_while_triton_is_down(pipeline, triton, proxy):
    pipeline.publish("m", scaler(pipeline, 1))
    triton.stop()
    status = pipeline.apply("m", scaler(pipeline, 2))
    assert (reason(status, "Reconciling"), versions_on_disk(pipeline.repository / "m")) == (
        "LoadPending",
        [1],
    )
    staged = snapshot(pipeline.root / ".triton-operator/staging/m/model")
    pipeline.restart()
    pipeline.again("m")
    assert snapshot(pipeline.root / ".triton-operator/staging/m/model") == staged

    proxy.requests.clear()
    triton.start()
    assert (pipeline.again("m").version, ask(triton, "m"), proxy.downloads) == (2, 2, [])


@pytest.mark.slow
def test_a_trial_that_outlasts_the_load_timeout_goes_on_in_a_later_pass(pipeline, triton, tmp_path):
    pipeline.load_timeout = 0.2
    pipeline.restart()
    gate = tmp_path / "gate"
    wait = waits_for(gate)
    assert reason(pipeline.apply("m", scaler(pipeline, 1, on_load=wait)), "Reconciling") == "LoadPending"
    for _ in range(3):
        pipeline.restart()
        wait_until(lambda: "still loading" in message(pipeline.again("m")))
    assert len(trials(pipeline.repository)) == 1
    gate.touch()
    wait_until(triton.ready_models)
    wait_until(lambda: pipeline.again("m").holds("Ready"))
    assert (triton.log().count("successfully loaded '.trial-"), leftovers(pipeline.root)) == (1, [])


def test_a_test_file_is_read_from_the_source_or_a_uri_and_watched(pipeline, triton):
    ones = np.ones((2, 3))  # FP64, as numpy makes it
    uri = pipeline.upload("m", python_scaler(2) | {"cases/a.npz": npz(x=ones, output=2 * ones)})
    pipeline.bucket.put("b.npz", npz(x=ones, output=2 * ones))
    tests = [{"name": "a", "file": "./cases/a.npz"}, {"name": "b", "file": pipeline.bucket.uri("b.npz")}]
    assert "It passed 2 test(s)" in pipeline.publish("m", uri, tests=tests).notes[-1]
    pipeline.publish("e", None, config=ensemble_around("m"))
    before = contents(pipeline.repository)

    pipeline.bucket.put("b.npz", npz(x=ones, output=3 * ones))
    assert "Test 'b' failed" in message(pipeline.again("m"), "Stalled")
    pipeline.bucket.put("b.npz", npz(x=np.array([os.system], object), output=ones))
    assert "b.npz of test 'b' holds pickled objects" in message(pipeline.again("m"), "Stalled")
    pipeline.bucket.put("b.npz", npz(x=ones, output=2 * ones))
    assert (pipeline.again("m").holds("Ready"), contents(pipeline.repository)) == (True, before)

    status = pipeline.apply("m", uri, tests=[{"name": "a", "file": "a.npz"}])
    assert "does not have. Of .npz it has cases/a.npz" in message(status, "Stalled")


@pytest.mark.slow
def test_an_ensembles_test_file_judges_its_member(pipeline, triton):
    ones = np.ones((1, 3), np.float32)
    wiring = b"""platform: "ensemble" max_batch_size: 8
        input { name: "x" data_type: TYPE_FP32 dims: 3 } output { name: "output" data_type: TYPE_FP32 dims: 3
          label_filename: "labels" }
        ensemble_scheduling { step { model_name: "m" model_version: -1
          input_map { key: "x" value: "x" } output_map { key: "output" value: "output" } } }"""
    pipeline.publish("m", scaler(pipeline, 1))
    uri = pipeline.upload(
        "e", {"config.pbtxt": wiring, "labels": b"a\nb\nc\n", "case.npz": npz(x=ones, output=ones)}
    )
    pipeline.publish("e", uri, tests=[{"name": "case", "file": "case.npz"}])
    assert "the ensemble 'e'" in message(pipeline.apply("m", scaler(pipeline, 2)), "Stalled")

    pipeline.bucket.put("e/case.npz", npz(x=ones, output=2 * ones))
    assert reason(pipeline.again("e")) == "TestFailed"
    assert [pipeline.again(name).holds("Ready") for name in "me"] == [True, True]
