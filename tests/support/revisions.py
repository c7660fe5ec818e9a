"""Resources and revisions as plain values, for the tests of pure decisions."""

from dev.samples import model_manifest, python_scaler
from triton_operator.api.resource import TritonModel
from triton_operator.api.spec import Format
from triton_operator.repository.digest import FileEntry
from triton_operator.repository.record import Revision, Version

CONFIG = python_scaler(1)["config.pbtxt"].decode() + "version_policy { latest { num_versions: 2 } }\n"


def resource(status=None, **spec):
    return TritonModel.model_validate(model_manifest("m", "s3://b/m/", **spec) | {"status": status or {}})


def revision(versions, config=CONFIG, shared=None, **fields):
    """`versions` and `shared` map numbers and paths to a word for their content, which is also its origin."""
    return Revision(
        Format.PYTHON,
        config,
        {n: Version(word, {"model.py": FileEntry(1, word)}, word) for n, word in versions.items()},
        {path: FileEntry(1, word) for path, word in (shared or {}).items()},
        origin=versions[max(versions)],
        **fields,
    )
