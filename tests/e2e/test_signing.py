"""Signatures in the running operator, whose models are prepared by Jobs."""

import pytest

from dev.samples import python_scaler
from tests.support.models import message
from tests.support.signing import OTHER, RELEASE, VERIFY

pytestmark = pytest.mark.slow


def test_a_job_verifies_and_a_withdrawn_key_is_reported_long_before_the_interval(site):
    def keep_in_secret(key):
        metadata = {"name": "keys", "namespace": site.namespace}
        site.cluster.apply(
            {
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": metadata,
                "stringData": {"team.pub": key.public},
            }
        )

    (folder := site.folder / "keys").mkdir()
    (folder / "release.pub").write_text(RELEASE.public)
    keep_in_secret(RELEASE)
    site.start(f"--trusted-keys={folder}", executor="job")
    files = RELEASE.sign(python_scaler(2))
    site.apply("bad", site.upload("bad", files | python_scaler(3)), interval="1h")
    site.apply("ours", site.upload("m", files), interval="1h")
    site.apply("theirs", site.upload("m", files), source=VERIFY, interval="1h")
    assert "Altered: model.py." in message(site.refused("bad", "SignatureInvalid"))
    assert site.ready("ours").signed_by.key == site.ready("theirs").signed_by.key == "release.pub"

    keep_in_secret(OTHER)
    assert "no longer trusted" in message(site.refused("theirs", "SignatureInvalid"))
    assert site.status("ours").holds("Ready")
    (folder / "release.pub").unlink()
    assert site.refused("ours", "SignatureInvalid").deployed
