import io
import os
import shutil
import tarfile
import time

import pytest
import torch

from dev.proxy import s3_error
from dev.samples import offset, python_scaler
from tests.support.models import contents, leftovers, message, reason, snapshot, versions_on_disk
from triton_operator.limits import Limits
from triton_operator.modelconfig import parse


def factor_in(folder):
    return int((folder / "model.py").read_text().split("x * ")[1].split()[0])


def numbered(*numbers):
    files = {f"{number}/model.py": python_scaler(number)["model.py"] for number in numbers}
    return files | {"config.pbtxt": python_scaler(1)["config.pbtxt"]}


def archived(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


class Keyed(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return {"scaled": x * self.factor}


def wrapped(pipeline, factor):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(Keyed(factor), torch.ones(1, 3), strict=False), file)
    pipeline.bucket.put(f"keyed-{factor}.pt", file.getvalue())
    return pipeline.bucket.uri(f"keyed-{factor}.pt")


@pytest.mark.parametrize("kind", ["object", "archive", "wrapped"])
def test_a_revert_restores_the_content_under_a_new_number_without_a_download(pipeline, proxy, kind):
    def source(factor):
        if kind == "archive":
            pipeline.bucket.put(f"{factor}.tgz", archived(python_scaler(factor)))
            return pipeline.bucket.uri(f"{factor}.tgz")
        return wrapped(pipeline, factor) if kind == "wrapped" else pipeline.scaler(factor)

    first = source(1)
    digest = pipeline.publish("m", first).digest
    original = contents(pipeline.repository / "m" / "1")
    pipeline.publish("m", source(2))
    proxy.requests.clear()
    inspections = pipeline.sandbox.tasks_started

    status = pipeline.publish("m", first)

    assert (status.version, status.versions, status.digest) == (3, [2, 3], digest)
    assert contents(pipeline.repository / "m" / "3") == original
    assert proxy.downloads == []
    assert pipeline.sandbox.tasks_started - inspections == (kind == "wrapped")  # only to wrap it again
    assert all(path.stat().st_nlink == 1 for path in pipeline.repository.rglob("*") if path.is_file())
    assert leftovers(pipeline.root) == []


@pytest.mark.parametrize("kind", ["plain", "wrapped"])
def test_an_edit_of_the_config_touches_no_version(pipeline, proxy, kind):
    uri = wrapped(pipeline, 1) if kind == "wrapped" else pipeline.scaler(1)
    pipeline.publish("m", uri)
    before = snapshot(pipeline.repository / "m" / "1")
    proxy.requests.clear()

    status = pipeline.publish("m", uri, config={"maxBatchSize": 32})

    assert (status.versions, status.signature.max_batch_size) == ([1], 32)
    assert parse((pipeline.repository / "m" / "config.pbtxt").read_text()).max_batch_size == 32
    assert snapshot(pipeline.repository / "m" / "1") == before
    assert proxy.downloads == []


def test_one_changed_shard_is_the_only_download(pipeline, proxy):
    shards = {f"shard-{index}": os.urandom(50_000) for index in range(8)}
    uri = pipeline.upload("m", python_scaler(1) | shards)
    pipeline.publish("m", uri)
    pipeline.bucket.put("m/shard-3", replacement := os.urandom(50_000))
    proxy.requests.clear()

    assert pipeline.again("m").version == 2
    assert proxy.downloaded_bytes == 50_000
    assert (pipeline.repository / "m/2/shard-3").read_bytes() == replacement


def test_a_pinned_version_is_replaced_and_retires_higher_ones(pipeline):
    model = pipeline.repository / "m"
    for factor in (1, 2, 3):
        pipeline.publish("m", pipeline.upload(f"v{factor}", python_scaler(factor)), retainVersions=3)

    assert pipeline.publish(
        "m", pipeline.upload("v7", python_scaler(7)), version=2, retainVersions=3
    ).versions == [1, 2]
    assert (versions_on_disk(model), factor_in(model / "1"), factor_in(model / "2")) == ([1, 2], 1, 7)
    assert pipeline.publish("m", pipeline.bucket.uri("v7/"), retainVersions=1).versions == [2]
    assert pipeline.publish("m", pipeline.bucket.uri("v1/"), version=20261225).versions == [2, 20261225]


def test_one_numbered_folder_sets_the_first_number_and_several_keep_their_own(pipeline):
    assert pipeline.publish("one", uri := pipeline.upload("one", numbered(7))).versions == [7]
    pipeline.bucket.put("one/7/model.py", python_scaler(8)["model.py"])
    assert pipeline.again("one").versions == [7, 8]

    assert pipeline.publish("many", uri := pipeline.upload("many", numbered(1, 4, 9))).versions == [1, 4, 9]
    kept = snapshot(pipeline.repository / "many" / "4")
    pipeline.bucket.delete("many/9/model.py")
    pipeline.upload("many", numbered(5, 6))
    assert pipeline.again("many").versions == versions_on_disk(pipeline.repository / "many") == [1, 4, 5, 6]
    assert snapshot(pipeline.repository / "many" / "4") == kept
    assert "several version folders" in message(pipeline.apply("many", uri, version=3))


def test_a_wiped_volume_keeps_the_numbering(pipeline):
    for factor in (1, 2):
        pipeline.publish("m", pipeline.upload(f"v{factor}", python_scaler(factor)))
    shutil.rmtree(pipeline.root)
    assert pipeline.again("m").versions == [2]
    shutil.rmtree(pipeline.root)
    assert pipeline.publish("m", pipeline.bucket.uri("v1/")).versions == [3]


def test_a_breaking_signature_needs_consent_but_going_back_does_not(pipeline):
    first = pipeline.upload("x", python_scaler(1))
    renamed = pipeline.upload("y", python_scaler(2, input_name="y"))
    pipeline.publish("m", first)

    refused = pipeline.apply("m", renamed)
    assert (reason(refused), refused.versions) == ("BreakingChange", [1])
    assert "allowBreakingChanges" in message(refused)
    assert pipeline.publish("m", renamed, allowBreakingChanges=True).versions == [2]
    assert versions_on_disk(pipeline.repository / "m") == [2]
    assert pipeline.publish("m", first).versions == [3]


def test_an_upload_in_progress_is_not_published(pipeline):
    uri = pipeline.upload("m", python_scaler(1))
    pipeline.publish("m", uri, interval="1s")
    pipeline.settle = 3600
    pipeline.restart()
    pipeline.runtime.debounce.min_age = 0

    for shard in ("a", "b"):
        pipeline.bucket.put(f"m/{shard}", b"weights")
        status = pipeline.again("m")
        assert (status.version, status.holds("Ready"), reason(status, "Reconciling")) == (
            1,
            True,
            "SourceChanging",
        )
        time.sleep(pipeline.outcome.retry_after)
    assert pipeline.again("m").version == 2

    pipeline.bucket.put("m/c", b"weights")
    assert pipeline.publish("m", uri, config=offset(1)).version == 3


def test_refused_content_is_not_pulled_again_until_something_changes(pipeline, proxy):
    pipeline.bucket.put("m.pt", b"not a model")
    uri = pipeline.bucket.uri("m.pt")
    refused = pipeline.apply("m", uri)
    assert reason(refused) == "InvalidArtifact"
    assert leftovers(pipeline.root) == []
    proxy.requests.clear()

    pipeline.restart()
    assert pipeline.again("m") == refused
    assert proxy.downloads == []
    pipeline.apply("m", uri, annotations={"triton-operator.dev/requestedAt": "1"})
    assert len(proxy.downloads) == 1


def test_an_outage_does_not_make_a_refused_upload_ready(pipeline, proxy):
    pipeline.publish("m", pipeline.upload("m", python_scaler(1)))
    pipeline.bucket.put("m/config.pbtxt", b"not a config")
    assert reason(pipeline.again("m")) == "InvalidConfig"

    proxy.inject(s3_error(503, "SlowDown"))
    status = pipeline.again("m")
    assert (reason(status, "Stalled"), status.holds("Ready"), status.holds("SourceAvailable")) == (
        "InvalidConfig",
        False,
        False,
    )
    proxy.inject(s3_error(403, "AccessDenied"))
    assert [reason(pipeline.again("m")) for _ in range(2)] == ["AccessDenied"] * 2
    proxy.clear()
    pipeline.upload("m", python_scaler(1))
    assert pipeline.again("m").holds("Ready")
    proxy.inject(s3_error(503, "SlowDown"))
    assert pipeline.again("m").holds("Ready")


def test_an_upload_past_a_limit_is_not_ready_and_leaves_the_model_deployed(pipeline, proxy):
    pipeline.limits = Limits(max_files=2)
    pipeline.restart()
    pipeline.publish("m", pipeline.upload("m", python_scaler(1)))
    pipeline.bucket.put("m/third", b"")
    status = pipeline.again("m")
    assert (reason(status), status.holds("Ready"), status.deployed) == ("LimitExceeded", False, True)
    proxy.inject(s3_error(503, "SlowDown"))
    assert reason(pipeline.again("m")) == "LimitExceeded"


def test_an_emptied_prefix_leaves_the_model_deployed(pipeline):
    pipeline.publish("m", pipeline.upload("m", python_scaler(1)))
    before = snapshot(pipeline.repository)
    for key in python_scaler(1):
        pipeline.bucket.delete(f"m/{key}")
    status = pipeline.again("m")
    assert (status.deployed, reason(status, "SourceAvailable"), status.holds("Stalled")) == (
        True,
        "SourceNotFound",
        True,
    )
    assert snapshot(pipeline.repository) == before


def test_a_name_that_triton_cannot_route_is_refused(pipeline):
    assert reason(pipeline.apply("stats", pipeline.upload("m", python_scaler(1)))) == "InvalidConfig"
    pipeline.delete("stats")
    assert not (pipeline.repository / "stats").exists()
