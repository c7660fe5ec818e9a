"""Python models with packages, on Tritons whose Python has only numpy."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from dev import tools
from dev.process import wait_until
from dev.samples import ask, expecting, python_scaler
from tests.support.models import contents, leftovers, message, reason, snapshot
from tests.support.packages import importer, index, use_index
from tests.support.replicas import fed, fleet
from triton_operator.prepare.packages.target import TritonPython

__all__ = ["fed", "fleet", "index"]

FAST = {"requirements": ["fast"]}


def files_below(root):
    """Yields each file's inode and content. A mirror may be removing files meanwhile."""
    for parent, _, names in os.walk(root):
        for name in names:
            with suppress(FileNotFoundError), open(os.path.join(parent, name), "rb") as file:
                yield os.fstat(file.fileno()).st_ino, file.read()


def wheels(root):
    """Each file below a folder that holds a wheel, once however many names it has."""
    return {inode for inode, content in files_below(root) if content.startswith(b"PK\3\4")}


@pytest.mark.slow
def test_packages_are_resolved_once_shared_and_kept_for_restarts_new_replicas_and_rollbacks(index, fleet):
    pod = fleet.pod("a")
    use_index(fleet, index)
    index.add("helper", "1", {"helper-1.data/purelib/helper.py": "FACTOR = 7"})
    index.add_compiled("fast", 2, ["helper", "numpy"])
    uri = fleet.upload("first", importer())
    assert fleet.publish("m", uri, tests=expecting(2), **FAST).packages == ["fast==2", "helper==1"]

    index.add_compiled("fast", 3)
    index.requests.clear()
    fleet.publish("twin", fleet.upload("helped", importer("helper")), tests=expecting(7), **FAST)
    retrained = fleet.publish("m", fleet.upload("second", importer(note="retrained")), **FAST)
    assert (retrained.versions, retrained.packages, index.requests) == ([1, 2], ["fast==2", "helper==1"], [])
    wait_until(lambda: [len(wheels(each.root)) for each in (fleet, pod)] == [2, 2])

    upgraded = fleet.publish("m", uri, requirements=["fast>=3"])
    assert (upgraded.versions, upgraded.packages) == ([2, 3], ["fast==3"])
    assert [ask(pod.triton, "m"), ask(pod.triton, "m", 2), ask(pod.triton, "twin")] == [3, 2, 7]

    index.requests.clear()
    fleet.restart()
    use_index(fleet, index)
    assert fleet.publish("m", uri, requirements=["fast>=3"], rollbackTo=2).packages == [
        "fast==2",
        "helper==1",
    ]
    late = fleet.pod("b")
    assert ([ask(each.triton, "m") for each in (pod, late)], index.requests) == ([2, 2], [])
    assert not any(b"w0rd" in content for _, content in files_below(fleet.root))

    for name in ("m", "twin"):
        fleet.delete(name)
    wait_until(lambda: not (leftovers(pod.root) or wheels(pod.root) or wheels(fleet.root)))


@pytest.fixture
def served(index, pipeline, start_triton):
    """A Triton that serves the model m, with version 2 of the package."""
    triton = start_triton(pipeline.repository)
    pipeline.serve_with(triton)
    use_index(pipeline, index)
    index.add_compiled("fast", 2)
    pipeline.uri = pipeline.upload("m", importer())
    pipeline.publish("m", pipeline.uri, **FAST)
    return triton


def test_each_failure_names_its_cause_and_the_served_version_stays(index, pipeline, served):
    def refused(uri=pipeline.uri, **spec):
        status = pipeline.apply("m", uri, **spec)
        assert (status.version, status.packages, ask(served, "m")) == (1, ["fast==2"], 2)
        assert "skipChecks" not in message(status)
        return f"{reason(status)}: {message(status)}"

    assert "InvalidRequirements: The package index has no package named fsat" in refused(
        requirements=["fsat"]
    )
    assert "no requirements file 'requirements.txt'" in refused(requirementsFile="requirements.txt")
    assert "only the formats python, pyfunc and image" in refused(pipeline.scaler(2), **FAST)
    forgotten = refused(pipeline.upload("other", importer("other")), **FAST)
    assert "No module named 'other'" in forgotten
    assert "spec.requirements" in forgotten
    index.failing = {"/"}
    assert "PackageIndexUnavailable: The package index could not be read" in refused(requirements=["fast>1"])

    index.failing = set()
    index.add("fast", "9", {"fast.py": "FACTOR = 9"}, python="<3.11")
    assert pipeline.publish("m", pipeline.uri, **FAST).version == 1
    use_index(pipeline, index, TritonPython("3.10"))
    assert f"must set --triton-python to {tools.PYTHON}" in refused(**FAST)


def test_a_lost_wheel_comes_back_at_its_recorded_version_and_only_with_its_content(index, pipeline, served):
    (wheel,) = (pipeline.repository / "m/1/.packages").glob("*.whl")
    published = contents(pipeline.repository)
    index.add_compiled("fast", 3)
    wheel.write_bytes(b"damaged")
    assert pipeline.again("m").holds("Ready")
    assert (contents(pipeline.repository), ask(served, "m")) == (published, 2)

    wheel.unlink()
    index.add_compiled("fast", 2, ["replaced"])
    assert "the index now has another file for that version" in message(pipeline.again("m"))


@pytest.mark.slow
def test_models_that_are_applied_together_share_a_wheel_which_a_pod_keeps_only_while_it_is_in_use(
    index, pipeline, served, tmp_path
):
    def unpacked():
        return sorted(path.name for path in (tmp_path / "tmp").glob("*/*/site-packages/*.dist-info"))

    for version in (3, 4):
        index.add("fast", str(version), {"fast.py": f"FACTOR = {version}"})
    for name in "ab":
        pipeline.declare(name, pipeline.uri, requirements=["fast==3"])
    with ThreadPoolExecutor() as pool:
        assert [status.packages for status in pool.map(pipeline.again, "ab")] == [["fast==3"]] * 2
    assert (len(index.downloads), len(wheels(pipeline.repository))) == (2, 2)

    for name in "ab":
        pipeline.delete(name)
    assert unpacked() == ["fast-2.dist-info", "fast-3.dist-info"]
    pipeline.publish("other", pipeline.uri, requirements=["fast==4"])
    assert unpacked() == ["fast-2.dist-info", "fast-4.dist-info"]


def test_without_a_trial_a_second_model_downloads_nothing_and_touches_no_served_file(index, pipeline):
    use_index(pipeline, index)
    index.add("fast", "2", {"fast.py": "FACTOR = 2"})
    uri = pipeline.upload("m", importer() | {"requirements.txt": b"fast\r\n"})
    pipeline.publish("m", uri, requirementsFile="requirements.txt")
    before = snapshot(pipeline.repository / "m")
    assert pipeline.publish("twin", uri, **FAST).packages == ["fast==2"]
    assert pipeline.publish("m", uri, **FAST).version == 1
    assert (snapshot(pipeline.repository / "m"), len(index.downloads)) == (before, 1)


def test_another_python_resolves_again_and_removes_the_versions_that_it_could_not_load(index, pipeline):
    use_index(pipeline, index, TritonPython("3.12"))
    index.add("fast", "2", {"fast.py": "FACTOR = 2"})
    pipeline.publish("m", pipeline.upload("m", importer()), **FAST)
    use_index(pipeline, index, TritonPython("3.13"))
    assert pipeline.again("m").versions == [2]


@pytest.mark.slow
def test_after_a_wipe_a_model_gets_the_versions_that_it_had_or_is_refused(index, pipeline):
    def wipe():
        shutil.rmtree(pipeline.root)
        pipeline.restart()
        use_index(pipeline, index)

    use_index(pipeline, index)
    index.add("helper", "1", {"helper.py": ""})
    index.add_compiled("fast", 2, ["helper"])
    uri = pipeline.upload("m", importer())
    before = pipeline.publish("m", uri, **FAST)
    index.add("helper", "2", {"helper.py": ""})
    index.add_compiled("fast", 3, ["helper"])
    wipe()
    assert pipeline.publish("newcomer", uri, **FAST).packages == ["fast==3", "helper==2"]
    with pipeline.outage():
        assert not pipeline.again("m").holds("Deployed")
    after = pipeline.again("m")
    assert (after.packages, after.version, after.digest) == (["fast==2", "helper==1"], 1, before.digest)

    wipe()
    pipeline.resources["m"].status.packages[1] = "helper==0.5"  # as if the index had dropped that version
    status = pipeline.again("m")
    assert (reason(status), "held to the versions" in message(status)) == ("InvalidRequirements", True)
    assert pipeline.publish("m", uri, requirements=["fast", "helper>=1"]).packages == ["fast==3", "helper==2"]


def test_a_requirements_file_that_the_spec_does_not_name_is_only_a_file(index, pipeline):
    use_index(pipeline, index)
    files = python_scaler(2) | {"requirements.txt": b"-e git+https://code.invalid/tool\n"}
    assert pipeline.publish("m", pipeline.upload("m", files)).packages is None
    version = pipeline.repository / "m/1"
    assert sorted(os.listdir(version)) == ["__pycache__", "model.py", "requirements.txt"]
    assert ((version / "model.py").read_bytes(), index.requests) == (files["model.py"], [])
