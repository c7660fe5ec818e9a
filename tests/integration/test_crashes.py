"""A crash at every step of every kind of change."""

import itertools
import os
import shutil
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest

from dev.backends import custom
from dev.process import free_port
from dev.samples import offset, python_scaler
from tests.support.crashes import crashing_at, like_nfs
from tests.support.models import UNTRIED, contents, leftovers, reason, trials
from triton_operator.modelconfig import parse
from triton_operator.triton import polling
from triton_operator.triton.replica import Replica

pytestmark = pytest.mark.slow

FILESYSTEMS = pytest.mark.parametrize("filesystem", [nullcontext, like_nfs], ids=["exchange", "nfs"])


@dataclass
class Change:
    before: list[int]
    factor: int | None
    spec: dict = field(default_factory=dict)
    input_name: str = "x"
    labels: bytes = b"old"


CHANGES = {
    "first": Change([], 1),
    "new version": Change([1, 2], 3),
    "config": Change([1, 2], 2, {"config": offset(1)}),
    "both": Change([1, 2], 3, {"config": offset(1)}),
    "replaced": Change([1, 2], 3, {"version": 2}),
    "lower": Change([1, 2], 3, {"version": 1}),
    "signature": Change([1, 2], 3, {"allowBreakingChanges": True}, "y"),
    "labels too": Change([1, 2], 3, labels=b"new"),
    "delete": Change([1, 2], None),
}


def entries(model):
    """By name, the content of each version folder and of the config."""
    found = model.iterdir() if model.is_dir() else ()
    return {entry.name: contents(entry) if entry.is_dir() else entry.read_text() for entry in found}


def each_crash(pipeline, act, filesystem, lead_up=lambda: None):
    """Runs `act` from the same start once for each step, and yields after it crashed there."""
    start = shutil.copytree(pipeline.root, pipeline.root.with_name("start"))
    resources = dict(pipeline.resources)

    def reset():
        shutil.rmtree(pipeline.root)
        shutil.copytree(start, pipeline.root)
        pipeline.resources = dict(resources)
        pipeline.restart()

    for step in itertools.count():
        reset()
        lead_up()
        with filesystem(), crashing_at(step) as attempts:
            act()
        if len(attempts) <= step:
            assert step > 1
            return
        yield step


def doubling_sources(pipeline, folder):
    """Returns a function that uploads a model of the C backend with some weights, and gives its URI."""
    library = custom.build(folder / custom.LIBRARY, 2).read_bytes()
    files = {"config.pbtxt": custom.CONFIG.encode(), custom.LIBRARY: library}
    return lambda weights: pipeline.upload(weights, files | {"1/weights": weights.encode()})


def recover(pipeline, filesystem, act):
    with filesystem():
        pipeline.restart()
        result = act()
    pipeline.runtime.volume.empty_trash()
    assert leftovers(pipeline.root) == [], result
    return result


@FILESYSTEMS
@pytest.mark.parametrize("kind", CHANGES)
def test_a_crash_leaves_whole_parts_and_recovery_finishes_or_reverts(pipeline, kind, filesystem):
    change, model = CHANGES[kind], pipeline.repository / "m"

    def source(factor, input_name="x", labels=b"old"):
        files = python_scaler(factor, input_name=input_name)
        files |= {"1/model.py": files["model.py"], "1/weights": bytes(factor), "labels.txt": labels}
        del files["model.py"]
        return pipeline.upload(f"v{factor}", files)

    pipeline.runtime.volume.open()
    for factor in change.before:
        pipeline.publish("m", old_uri := source(factor))
    uri = change.factor and source(change.factor, change.input_name, change.labels)
    old, resources = entries(model), dict(pipeline.resources)
    saved = shutil.copytree(pipeline.root, pipeline.root.with_name("saved"))

    def act():
        return pipeline.apply("m", uri, **change.spec) if uri else pipeline.delete("m")

    act()
    new = entries(model)
    assert new != old
    shutil.rmtree(pipeline.root)
    saved.rename(pipeline.root)
    pipeline.resources = resources

    for step in each_crash(pipeline, act, filesystem):
        found = entries(model)
        for name, content in found.items():
            assert content in (old.get(name), new.get(name)), (step, name)
        if found:
            assert "config.pbtxt" in found, step
        if kind in ("signature", "labels too"):
            assert found in (old, new, {}), step
        if filesystem is nullcontext:
            assert old.keys() & new.keys() <= found.keys(), step

        if step % 2 and old and uri:
            assert recover(pipeline, filesystem, lambda: pipeline.apply("m", old_uri)).holds("Ready"), step
            highest = max((name for name in entries(model) if name.isdigit()), key=int)
            assert (entries(model)[highest], entries(model)["config.pbtxt"]) == (
                old["2"],
                old["config.pbtxt"],
            ), step
        else:
            recover(pipeline, filesystem, act)
            assert entries(model) == new, step


@FILESYSTEMS
@pytest.mark.parametrize("kind", ["first", "new version", "replaced", "config"])
def test_a_crash_during_a_withdrawal_ends_with_the_old_version_served(
    pipeline, start_triton, tmp_path, kind, filesystem
):
    """The C backend loads in milliseconds, and only Triton can tell that it fails its test."""
    source = doubling_sources(pipeline, tmp_path)
    model, triton = pipeline.repository / "m", start_triton(pipeline.repository)
    pipeline.serve_with(triton)
    pipeline.runtime.volume.open()

    if kind != "first":
        pipeline.publish("m", source("old"))
    old = entries(model) if kind == "first" else contents(model)
    tensor = {"dataType": "FP32", "shape": [1], "data": [1]}
    spec = {
        "tests": [
            {"name": "t", "inputs": [tensor | {"name": "INPUT"}], "outputs": [tensor | {"name": "OUTPUT"}]}
        ]
    }
    spec |= {"replaced": {"version": 1}, "config": {"config": offset(1)}}.get(kind, {})
    uri = source("old" if kind == "config" else "new")

    def act():
        return pipeline.apply("m", uri, **spec, **UNTRIED)

    for step in each_crash(pipeline, act, filesystem):
        if model.exists():
            assert parse((model / "config.pbtxt").read_text()).name == "m", step
            assert all(
                contents(each)["weights"] in (b"old", b"new") for each in model.iterdir() if each.is_dir()
            )
        assert reason(recover(pipeline, filesystem, act)) == "TestFailed", step
        assert contents(model) == old, step
        assert Replica(triton.url).ready_versions("m") == ({1} if old else set()), step
        if old:
            assert triton.infer("m", {"INPUT": np.ones(1, np.float32)})["OUTPUT"][0] == 2


@pytest.mark.parametrize("verdict", ["Succeeded", "TestFailed", "TrialFailed"])
@pytest.mark.parametrize("kind", ["new version", "config"])
def test_a_crash_during_a_trial_shows_clients_nothing_and_leaves_nothing(
    pipeline, start_triton, tmp_path, kind, verdict
):
    """The C backend doubles its input. It is the model's tests, or its ensemble's, that a change fails."""
    source = doubling_sources(pipeline, tmp_path)
    model, triton = pipeline.repository / "m", start_triton(pipeline.repository)
    pipeline.serve_with(triton)

    def tests(answer):
        tensor = {"dataType": "FP32", "shape": [1]}
        inputs, outputs = (
            [tensor | {"name": "INPUT", "data": [1]}],
            [tensor | {"name": "OUTPUT", "data": [answer]}],
        )
        return [{"name": "t", "inputs": inputs, "outputs": outputs}]

    port = {"dataType": "TYPE_FP32", "dims": [-1]}
    step = {
        "modelName": "m",
        "modelVersion": -1,
        "inputMap": {"INPUT": "INPUT"},
        "outputMap": {"OUTPUT": "OUTPUT"},
    }
    wiring = {
        "input": [port | {"name": "INPUT"}],
        "output": [port | {"name": "OUTPUT"}],
        "ensembleScheduling": {"step": [step]},
    }
    pipeline.publish("m", source("old"))
    pipeline.publish("e", None, config=wiring, tests=tests(2))
    if verdict == "TrialFailed":
        assert reason(pipeline.apply("e", None, config=wiring, tests=tests(3))) == "TestFailed"
    old, uri = contents(model), source("old" if kind == "config" else "new")
    spec = {"tests": tests(3 if verdict == "TestFailed" else 2)} | (
        {"config": offset(1)} if kind == "config" else {}
    )

    def act():
        return pipeline.apply("m", uri, **spec)

    during_trial = 0
    for step in each_crash(pipeline, act, nullcontext):
        during_trial += bool(trials(pipeline.repository))
        if verdict != "Succeeded" or trials(pipeline.repository):
            assert contents(model) == old, step
        status = recover(pipeline, nullcontext, act)
        assert (reason(status), contents(model) == old) == (verdict, verdict != "Succeeded"), (step, status)
        assert [entry.revision for entry in status.history] == [2, 1], step
        assert triton.ready_models() == {"m", "e"}, step
        assert triton.infer("e", {"INPUT": np.ones(1, np.float32)})["OUTPUT"][0] == 2
    assert during_trial


@pytest.mark.parametrize("act", ["hold", "refuse", "release", "repair"])
def test_no_crash_shows_clients_a_candidate_or_loses_it(pipeline, start_triton, tmp_path, act):
    """The C backend multiplies by the factor that it was built with, and the right answers are doubles."""
    model, triton = pipeline.repository / "m", start_triton(pipeline.repository)
    pipeline.serve_with(triton)
    pipeline.bucket.put("holdout.csv", b"INPUT,y\n1,2\n2,4\n")
    evaluation = {
        "data": pipeline.bucket.uri("holdout.csv"),
        "target": "y",
        "require": [{"metric": "MAE", "maxDrop": 0}],
    }
    spec = {"evaluation": evaluation, "approval": "Manual"}

    def source(factor):
        library = custom.build(tmp_path / f"{factor}.so", factor).read_bytes()
        return pipeline.upload(
            f"v{factor}", {"config.pbtxt": custom.CONFIG.encode(), f"1/{custom.LIBRARY}": library}
        )

    def answer(name):
        return triton.infer(name, {"INPUT": np.ones(1, np.float32)})["OUTPUT"][0]

    pipeline.publish("m", source(3), evaluation=evaluation)
    old, uri = contents(model), source(9 if act == "refuse" else 2)
    if act in ("release", "repair"):
        candidate = pipeline.publish("m", uri, **spec).candidate
        spec |= {"approved": candidate.id} if act == "release" else {}

    def change():
        return pipeline.apply("m", uri, **spec)

    def lead_up():
        if act == "repair":
            next(model.rglob("*.so")).unlink()

    for step in each_crash(pipeline, change, nullcontext, lead_up):
        assert act == "release" or (answer("m") == 3 and not (model / "2").exists()), step
        pipeline.restart()
        status = change()
        assert reason(status) == ("EvaluationFailed" if act == "refuse" else "Succeeded"), (step, status)
        if act == "release":
            assert (answer("m"), status.candidate, status.history[0].id) == (2, None, candidate.id), step
            triton.unload("m")  # the next step starts from the old files
        else:
            assert (answer("m"), contents(model)) == (3, old), step
            assert act == "refuse" or answer(status.candidate.model_name) == 2, step
        pipeline.runtime.volume.empty_trash()
        assert act in ("hold", "repair") or leftovers(pipeline.root) == [], step


@FILESYSTEMS
@pytest.mark.parametrize("act", ["replace", "restore"])
def test_no_crash_loses_a_revision_that_can_be_restored(pipeline, proxy, act, filesystem):
    uris = [pipeline.upload(f"v{factor}", python_scaler(factor)) for factor in (1, 2)]
    for uri in uris[: 1 + (act == "restore")]:
        pipeline.publish("m", uri, version=1)

    def change():
        return pipeline.publish("m", uris[1], version=1, rollbackTo=1 if act == "restore" else None)

    for step in each_crash(pipeline, change, filesystem):
        recover(pipeline, filesystem, change)
        proxy.requests.clear()
        for revision in (1, 2):
            pipeline.publish("m", uris[1], version=1, rollbackTo=revision)
            assert (pipeline.repository / "m/1/model.py").read_bytes() == python_scaler(revision)[
                "model.py"
            ], step
        assert proxy.requests == []


@FILESYSTEMS
@pytest.mark.parametrize("kind", ["new version", "signature"])
def test_a_crash_under_an_interim_config_ends_with_the_old_config(
    pipeline, start_triton, tmp_path, monkeypatch, kind, filesystem
):
    """The server polls another folder, so that the change stays unverified however long each step takes."""
    monkeypatch.setattr(polling, "_SCAN_SECONDS", 0)
    model, good = pipeline.repository / "m", pipeline.upload("v1", python_scaler(1))
    pipeline.publish("m", good)
    old = contents(model)
    pipeline.load_timeout = 0
    pipeline.serve_with(start_triton(tmp_path / "elsewhere", "poll"))
    update = python_scaler(2, input_name="y" if kind == "signature" else "x")
    uri = pipeline.upload("v2", update)

    def leave_unverified():
        pipeline.apply("m", uri, allowBreakingChanges=True)
        assert contents(model) != old

    narrowed = 0
    for step in each_crash(pipeline, lambda: pipeline.apply("m", good), filesystem, leave_unverified):
        narrowed += "specific" in entries(model).get("config.pbtxt", "")
        recover(pipeline, filesystem, lambda: pipeline.apply("m", good))
        assert contents(model) == old, step
    assert narrowed


@FILESYSTEMS
@pytest.mark.parametrize("spec", [{}, {"version": 5}, {"allowBreakingChanges": True}], ids=str)
def test_no_crash_loses_an_adopted_file(pipeline, spec, filesystem):
    theirs = {"config.pbtxt": python_scaler(5)["config.pbtxt"], "5/model.py": python_scaler(5)["model.py"]}
    pipeline.runtime.volume.open()
    (pipeline.repository / "m/5").mkdir(parents=True)
    for path, content in theirs.items():
        (pipeline.repository / "m" / path).write_bytes(content)
    uri = pipeline.upload("m", python_scaler(6, input_name="y" if "allowBreakingChanges" in spec else "x"))

    def act():
        pipeline.publish(
            "m", uri, retainVersions=1, annotations={"triton-operator.dev/adopt": "true"}, **spec
        )

    for step in each_crash(pipeline, act, filesystem):
        recover(pipeline, filesystem, act if step % 2 else lambda: pipeline.delete("m"))
        kept = contents(pipeline.repository) | contents(pipeline.root / ".triton-operator/adopted")
        assert set(theirs.values()) <= set(kept.values()), step


def test_a_volume_restored_from_a_copy_taken_mid_rollout_converges(pipeline):
    pipeline.publish("m", pipeline.upload("v1", python_scaler(1)))
    uri = pipeline.upload("v2", python_scaler(2))

    def act():
        return pipeline.apply("m", uri, config=offset(1))

    for step in each_crash(pipeline, act, nullcontext):
        os.rename(pipeline.root, lost := pipeline.root.with_name(f"lost-{step}"))
        shutil.copytree(lost, pipeline.root)
        pipeline.restart()
        act()
        assert act().holds("Ready"), step
        assert (pipeline.repository / "m/2/model.py").read_bytes() == python_scaler(2)["model.py"], step


@pytest.fixture
def waiting(pipeline):
    """Publishes `m`, and leaves a change to it waiting for a Triton that is not there."""

    def start(uri, **spec):
        pipeline.publish("m", pipeline.upload("v1", python_scaler(1)))
        before = contents(pipeline.repository / "m")
        pipeline.serve_with(SimpleNamespace(url=f"http://127.0.0.1:{free_port()}"))
        assert reason(pipeline.apply("m", uri, **spec, **UNTRIED)) == "LoadPending"
        return before

    return start


def test_a_rollout_can_be_undone_on_a_restored_copy(pipeline, waiting, proxy):
    before = waiting(pipeline.upload("v2", python_scaler(2)), version=1)
    shutil.copytree(pipeline.root.rename(pipeline.root.with_name("lost")), pipeline.root)
    pipeline.serve_with()
    proxy.requests.clear()
    pipeline.publish("m", pipeline.bucket.uri("v1/"))
    assert (contents(pipeline.repository / "m"), proxy.downloads) == (before, [])


@pytest.mark.parametrize("removed", ["repository/m", ".triton-operator/staging/m"])
def test_a_rollout_whose_files_were_removed_by_hand_starts_again(pipeline, waiting, removed):
    waiting(pipeline.upload("v2", python_scaler(2)), config=offset(1))
    shutil.rmtree(pipeline.root / removed)
    pipeline.serve_with()
    pipeline.again("m")
    assert pipeline.again("m").holds("Ready")
    assert (pipeline.repository / "m/2/model.py").read_bytes() == python_scaler(2)["model.py"]
    assert "offset" in parse((pipeline.repository / "m/config.pbtxt").read_text()).parameters


def test_one_unreadable_record_does_not_stop_the_other_models(pipeline):
    (pipeline.root / ".triton-operator/records/other.json").mkdir(parents=True)
    assert pipeline.apply("m", pipeline.upload("v1", python_scaler(1))).holds("Ready")
