"""Changes share a trial's name, so that Triton's metrics do not grow, and none is judged by what another left."""

import re

import pytest
import urllib3

from dev.backends import custom
from dev.process import HOST, wait_until
from dev.samples import ask, expecting, python_scaler
from tests.support.models import message, reason, trials, waits_for
from tests.support.pipeline import triton_of_pipeline

triton = triton_of_pipeline(flags=["--allow-metrics=true"])


def series(triton):
    page = urllib3.request("GET", f"http://{HOST}:{triton.metrics_port}/metrics").data.decode()
    return set(re.findall(r"^nv_inference_request_failure\{.*\}", page, re.MULTILINE))


def trial_names(triton):
    return re.findall(r"loading: (\.trial-[^:]+):", triton.log())


def change(pipeline, factor, expected, **options):
    uri = pipeline.upload(f"v{factor}", python_scaler(factor, **options))
    return pipeline.apply("m", uri, tests=expecting(expected))


@pytest.mark.slow
def test_refused_changes_add_no_series_to_tritons_metrics(pipeline, triton):
    assert change(pipeline, 1, 1).holds("Ready")
    assert reason(change(pipeline, 2, 9)) == "TestFailed"
    before = series(triton)
    assert any(".trial-m" in each for each in before)
    # The second change would pass if Triton still ran the first under the shared name.
    assert [reason(change(pipeline, *each)) for each in ((3, 9), (4, 3))] == ["TestFailed"] * 2
    assert series(triton) == before
    assert (change(pipeline, 5, 5).version, ask(triton, "m")) == (2, 5)
    assert {re.search('model="(.*?)"', each)[1] for each in series(triton) - before} == {"m"}


def test_a_trial_that_a_replica_kept_does_not_answer_for_the_next_change(pipeline, triton):
    assert reason(change(pipeline, 2, 9)) == "TestFailed"
    kept = pipeline.repository / trial_names(triton)[0]
    (kept / "1").mkdir(parents=True)
    for name, content in python_scaler(2).items():
        (kept / ("1" if name == "model.py" else "") / name).write_bytes(content)
    triton.load(kept.name)
    kept.rename(pipeline.root / "gone")
    assert (ask(triton, kept.name), reason(change(pipeline, 3, 2))) == (2, "TestFailed")
    assert not (pipeline.repository / "m").exists()
    assert set(trial_names(triton)) == {kept.name}


def test_a_change_does_not_wait_for_the_hanging_trial_of_the_change_before(pipeline, triton, tmp_path):
    pipeline.fleet.load_timeout, gate = 0.2, tmp_path / "gate"
    try:
        assert reason(change(pipeline, 2, 2, on_load=waits_for(gate))) == "LoadPending"
        wait_until(lambda: trial_names(triton) and "still loading" in message(pipeline.again("m")))
        pipeline.fleet.load_timeout = 120
        assert (change(pipeline, 3, 3).holds("Ready"), ask(triton, "m")) == (True, 3)
        assert trials(pipeline.repository) == trial_names(triton)[:1]
    finally:
        gate.touch()


def test_each_library_of_a_custom_backend_is_tried_under_its_own_name(pipeline, triton, tmp_path):
    tensor = {"dataType": "FP32", "shape": [1]}
    triples = {
        "name": "triples",
        "inputs": [tensor | {"name": "INPUT", "data": [1]}],
        "outputs": [tensor | {"name": "OUTPUT", "data": [3]}],
    }
    for factor, expected in ((2, "TestFailed"), (3, "Succeeded")):
        library = custom.build(tmp_path / custom.LIBRARY, factor).read_bytes()
        uri = pipeline.upload(f"v{factor}", {custom.LIBRARY: library, "config.pbtxt": custom.CONFIG.encode()})
        assert reason(pipeline.apply("m", uri, tests=[triples])) == expected
    assert len(set(trial_names(triton))) == 2
