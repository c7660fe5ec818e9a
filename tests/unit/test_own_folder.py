"""Which mentions of a model's name rule its trial out."""

import pytest

from tests.support.revisions import CONFIG
from triton_operator.api.spec import Format
from triton_operator.repository.digest import FileEntry
from triton_operator.repository.record import Revision, Version
from triton_operator.rollout.trial_plan import why_not_this_model


@pytest.mark.parametrize(
    ("file", "text", "rules_out"),
    [
        ("model.py", "open('/models/repository/m/1/weights')", True),
        ("model.py", 'open(f"{root}/m/1/weights")', True),
        ("model.py", 'HOME = "/models/m"', True),
        ("settings.json", '{"weights": "/models/m/1/weights"}', True),
        ("model.py", "# from https://example.com/models/m/1/", False),
        ("model.py", 'post("/v2/models/m/infer")', False),
        ("model.py", "open('/models/other-m/1/weights')", False),
        ("metadata.json", '{"model_uri": "models:/m/3", "data": "s3://bucket/m/2024/x"}', False),
        ("config.json", '{"_name_or_path": "/tmp/m", "run": "runs/m/3"}', False),
    ],
)
def test_only_a_path_into_the_repository_does(tmp_path, file, text, rules_out):
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / file).write_text(text)
    revision = Revision(Format.PYTHON, CONFIG, {1: Version("", {file: FileEntry(len(text), "")})})
    assert bool(why_not_this_model("m", revision, tmp_path)) == rules_out
