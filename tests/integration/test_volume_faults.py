import json
import os
import shutil
import subprocess

import pytest

from dev.process import free_port
from dev.proxy import s3_error
from dev.running import COMMAND
from dev.samples import model_manifest, python_scaler
from tests.support.models import UNTRIED, contents, message, reason, snapshot, versions_on_disk
from triton_operator.errors import StallingError

DAMAGE = {
    "truncated": lambda model: os.truncate(model / "2/model.py", 10),
    "edited": lambda model: (model / "2/model.py").write_bytes(python_scaler(9)["model.py"]),
    "linked": lambda model: [
        (model / "2/model.py").unlink(),
        (model / "2/model.py").symlink_to("../1/model.py"),
    ],
    "version removed": lambda model: shutil.rmtree(model / "2"),
    "config removed": lambda model: (model / "config.pbtxt").unlink(),
    "config edited": lambda model: (model / "config.pbtxt").write_text("max_batch_size: 1"),
    "labels removed": lambda model: (model / "labels.txt").unlink(),
    "stray version": lambda model: shutil.copytree(model / "1", model / "9"),
    "backup beside": lambda model: shutil.copytree(model / "1", model / "2-old"),
}


@pytest.fixture
def model(pipeline):
    for factor in (1, 2):
        files = python_scaler(factor)
        layout = {
            "config.pbtxt": files["config.pbtxt"],
            "1/model.py": files["model.py"],
            "labels.txt": b"a\nb\n",
        }
        pipeline.publish("m", pipeline.upload(f"v{factor}", layout))
    return pipeline.repository / "m"


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_repaired_and_the_other_version_is_left_alone(pipeline, model, damage):
    intact, sibling = contents(model), snapshot(model / "1")
    DAMAGE[damage](model)
    status = pipeline.again("m")
    assert (status.holds("Ready"), status.versions) == (True, [1, 2])
    assert contents(model) == intact
    assert snapshot(model / "1") == sibling
    assert "Damaged" in pipeline.events


def test_a_removed_directory_is_published_again_under_its_number(pipeline, model):
    shutil.rmtree(model)
    assert pipeline.again("m").versions == versions_on_disk(model) == [2]
    assert pipeline.reports[-1].deployed is False


def test_a_damaged_older_version_is_withdrawn_because_it_would_stop_a_fresh_server(pipeline, model):
    os.truncate(model / "1/model.py", 0)
    assert pipeline.again("m").versions == versions_on_disk(model) == [2]


def test_a_volume_restored_with_new_timestamps_is_not_damage(pipeline, model, proxy):
    for path in model.rglob("*"):
        os.utime(path, (1, 1))
    before = snapshot(model)
    proxy.requests.clear()
    assert pipeline.again("m").holds("Ready")
    assert (snapshot(model), proxy.downloads) == (before, [])


def test_with_s3_down_a_model_stays_ready_and_is_never_made_worse(pipeline, model, proxy):
    proxy.inject(s3_error(503, "ServiceUnavailable"))
    intact = contents(model)
    (model / "config.pbtxt").unlink()
    status = pipeline.again("m")
    assert (status.holds("Ready"), status.holds("Stalled")) == (True, False)
    assert reason(status, "SourceAvailable") == "SourceUnreachable"
    assert contents(model) == intact

    (model / "2/model.py").unlink()
    damaged = snapshot(model)
    status = pipeline.again("m")
    assert (status.deployed, reason(status, "Reconciling")) == (False, "SourceUnreachable")
    assert snapshot(model) == damaged


LATER_RECORDS = {
    "format 4": lambda record: {"format_version": 4, "unknown": []},
    "the format 'novel'": lambda record: (
        record | {"current": record["current"] | {"format": "novel", "more": 1}}
    ),
    "the reason 'Novel'": lambda record: record | {"failure": {"key": "", "reason": "Novel", "message": ""}},
    "the field 'novel'": lambda record: record | {"current": record["current"] | {"novel": 1}},
}


@pytest.mark.parametrize("novelty", LATER_RECORDS)
def test_a_record_of_a_later_release_is_left_untouched(pipeline, model, novelty):
    path = pipeline.root / ".triton-operator/records/m.json"
    path.write_text(json.dumps(LATER_RECORDS[novelty](json.loads(path.read_text()))))
    before = snapshot(model), path.read_bytes()
    pipeline.restart()

    status = pipeline.apply("m", pipeline.bucket.uri("v1/"))
    assert reason(status) == "UnsupportedRecord"
    assert "upgrade the operator" in message(status)
    with pytest.raises(StallingError, match=novelty):
        pipeline.delete("m")
    assert (snapshot(model), path.read_bytes()) == before


@pytest.fixture
def sync_on_tmpfs(minio, bucket, pipeline, tmp_path):
    """Runs a shell script in which `sync NAME` publishes to a 2 MiB volume, and returns the statuses."""
    for name, padding in (("small", 10), ("other", 20), ("large", 4 << 20)):
        uri = pipeline.upload(name, python_scaler(1) | {"weights": os.urandom(padding)})
        manifest = model_manifest("m", uri, source={"secretRef": None}, **UNTRIED)
        (tmp_path / f"{name}.json").write_text(json.dumps(manifest))
    (tmp_path / "v").mkdir()

    def run(script):
        # Without capabilities, root is refused like anybody else.
        sync = f'sync() {{ setpriv --bounding-set=-all "{COMMAND}" sync -f $1.json --volume v -o json $3 >$2.out; }}'
        command = f"mount -t tmpfs -o size=2m none v || exit 1; {sync}; {script}; true"
        environment = os.environ | minio.environment()
        subprocess.run(["unshare", "-rm", "sh", "-c", command], cwd=tmp_path, env=environment, check=True)
        statuses = (json.loads(path.read_text())[0]["status"] for path in sorted(tmp_path.glob("*.out")))
        return [status | status["conditions"][0] for status in statuses]

    return run


@pytest.mark.slow
def test_a_full_volume_says_what_is_needed_and_keeps_the_old_version(sync_on_tmpfs):
    _, too_large, full, healed = sync_on_tmpfs(
        "sync small 1; sync large 2; cat /dev/zero >v/filler; rm v/repository/m/1/weights; sync small 3; "
        "rm v/filler; sync small 4"
    )
    assert (too_large["reason"], too_large["deployed"], too_large["version"]) == (
        "InsufficientSpace",
        True,
        1,
    )
    needed, free = (int(word) for word in too_large["message"].split() if word.isdigit())
    assert needed >= 4 << 20 > 2 << 20 >= free
    assert full["reason"] == "InsufficientSpace"
    assert healed["reason"] == "Succeeded"


def test_an_unverified_rollout_is_undone_on_a_volume_that_has_filled_up_since(sync_on_tmpfs, tmp_path):
    _, waiting, undone = sync_on_tmpfs(
        f"sync small 1; sync other 2 --triton-url=127.0.0.1:{free_port()}; ls v/repository/m >before; "
        "cat /dev/zero >v/filler; sync small 3; ls v/repository/m >after"
    )
    assert (waiting["reason"], undone["reason"]) == ("LoadPending", "Succeeded")
    assert (tmp_path / "before").read_text().split() == ["1", "2", "config.pbtxt"]
    assert (tmp_path / "after").read_text().split() == ["1", "config.pbtxt"]


@pytest.mark.slow
def test_an_unwritable_volume_names_the_uid_path_and_mode(sync_on_tmpfs, tmp_path):
    forbidden, healed, read_only = sync_on_tmpfs(
        "chmod 555 v; sync small 1; chmod 755 v; sync small 2; mount -o remount,ro,bind v; sync large 3"
    )
    assert forbidden["reason"] == read_only["reason"] == "VolumeNotWritable"
    assert all(part in forbidden["message"] for part in ("UID 0", str(tmp_path / "v"), "0555"))
    assert healed["reason"] == "Succeeded"
    assert "Read-only" in read_only["message"]
    assert read_only["deployed"]


def test_a_resource_that_never_got_onto_an_unusable_volume_can_be_deleted(pipeline):
    pipeline.root.write_bytes(b"not a folder")
    assert not pipeline.apply("m", pipeline.upload("m", python_scaler(1))).holds("Ready")
    pipeline.delete("m")
    assert pipeline.root.read_bytes() == b"not a folder"
