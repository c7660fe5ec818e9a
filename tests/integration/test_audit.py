"""What a Job leaves behind is checked before it is published."""

import os
from dataclasses import replace

import pytest

from dev.samples import python_scaler
from tests.support.models import message, reason
from triton_operator.prepare.executor import LocalExecutor
from triton_operator.prepare.job.audit import audit


def described(**changes):
    return lambda staged, prepared: replace(prepared, revision=replace(prepared.revision, **changes))


def on_disk(change):
    def tamper(staged, prepared):
        change(staged)
        return prepared

    return tamper


TAMPERING = {
    "does not have the digest": on_disk(
        lambda staged: (staged / "1/model.py").write_bytes(python_scaler(2)["model.py"])
    ),
    "is missing": on_disk(lambda staged: (staged / "1/model.py").unlink()),
    "does not list": on_disk(lambda staged: (staged / "1/extra.py").touch()),
    "not a plain file": on_disk(lambda staged: os.symlink("/etc", staged / "1/link")),
    "folders": on_disk(lambda staged: (staged / "99").mkdir()),
    "config is for": described(config='name: "other" backend: "python"'),
    "config is invalid": described(config="max_batch_size: -1"),
    "listed source": described(origin="another"),
    "staged nothing": lambda staged, prepared: replace(prepared, staged=False),
}


def audited(pipeline, tamper, **spec):
    class Executor(LocalExecutor):
        def prepare(self, request, access, progress, waiting, cancel):
            prepared = super().prepare(request, access, progress, waiting, cancel)
            return audit(request, tamper(request.store.staged, prepared), cancel)

    pipeline.runtime = replace(pipeline.runtime, executor=Executor(pipeline.sandbox))
    return pipeline.apply("m", pipeline.upload("m", python_scaler(1)), **spec)


def test_an_honest_result_is_published(pipeline):
    assert audited(pipeline, lambda staged, prepared: prepared).holds("Ready")


def test_a_result_without_the_pinned_digest_is_not_published(pipeline):
    def without_digest(staged, prepared):
        origins = {key: replace(each, source_digest=None) for key, each in prepared.revision.origins.items()}
        return described(origins=origins)(staged, prepared)

    pin = {"digest": audited(pipeline, lambda staged, prepared: prepared).source_digest}
    assert audited(pipeline, lambda staged, prepared: prepared, source=pin).holds("Ready")
    status = audited(pipeline, without_digest, source=pin, retainVersions=3)
    assert (reason(status), "source.digest" in message(status)) == ("JobFailed", True)


@pytest.mark.parametrize("complaint", TAMPERING)
def test_a_result_that_does_not_match_its_files_is_not_published(pipeline, complaint):
    status = audited(pipeline, TAMPERING[complaint])
    assert reason(status) == "JobFailed"
    assert complaint in message(status)
    assert not (pipeline.repository / "m").exists()
