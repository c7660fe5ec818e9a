"""Which entries of a pull Secret a repository gets. The expectations follow the kubelet's credential keyring."""

import base64
import json

import pytest

from tests.support.sources import refused
from triton_operator.api.secret import Secret
from triton_operator.api.spec import Source
from triton_operator.errors import Reason
from triton_operator.sources.access import AccessPolicy
from triton_operator.sources.registry import resolve_access

GOOGLE_KEY = json.dumps({"type": "service_account", "private_key": "a\nb" * 40}, indent=2)


def logins_for(repository, data, **source):
    access = resolve_access(
        Source(uri=f"oci://{repository}:v1", **source), Secret("pull", data, {}), AccessPolicy()
    )
    return [base64.b64decode(header.removeprefix("Basic ")).decode() for _, header in access.login]


def config_of(addresses):
    auths = {address: {"username": "u", "password": address} for address in addresses.split()}
    return {".dockerconfigjson": json.dumps({"auths": auths})}


@pytest.mark.parametrize(
    ("repository", "addresses", "tried"),
    [
        ("quay.io/team-b/m", "quay.io/team-a quay.io/team-b", "quay.io/team-b"),
        ("quay.io/b/m", "quay.io *.io quay.io/b/m quay.io/b/", "quay.io/b/m quay.io/b/ quay.io *.io"),
        ("ml.azurecr.io/m", "*.azurecr.io *.io azurecr.io *.ml.azurecr.io", "*.azurecr.io"),
        ("eu-docker.pkg.dev/p/m", "*-docker.pkg.dev/q *-docker.*.dev/p", "*-docker.*.dev/p"),
        ("r.test:5000/m", "r.test r.test:500 r.test:* *.test:5000", "*.test:5000"),
        ("r.test/m", "http://r.test/ https://r.test/v1/", "http://r.test/ https://r.test/v1/"),
        ("r.test/m", "r.test r.test/v2/other r.test/v2/m", "r.test/v2/m r.test"),
        ("docker.io/org/m", "https://index.docker.io/v1/ quay.io", "https://index.docker.io/v1/"),
        ("index.docker.io/org/m", "https://index.docker.io/v1/ docker.io/org", "docker.io/org"),
        ("docker.io/m", "docker.io/m docker.io/library", "docker.io/library"),
        ("registry-1.docker.io/org/m", "docker.io", "docker.io"),
    ],
)  # fmt: skip
def test_every_matching_entry_is_tried_and_the_most_specific_first(repository, addresses, tried):
    assert logins_for(repository, config_of(addresses)) == [f"u:{address}" for address in tried.split()]


@pytest.mark.parametrize(
    ("repository", "addresses"),
    [
        ("quay.io/team-c/m", "quay.io/team-a quay.io/* https://index.docker.io/v1/"),
        ("ml.azurecr.io.other.test/m", "*.azurecr.io ml.azurecr.io *"),
        ("a.b.azurecr.io/m", "*.azurecr.io b.azurecr.io"),
        ("r.test/m", "r.test:5000 r.tes r.tes? [r].test other.test/r.test"),
    ],
)
def test_a_repository_gets_no_login_that_does_not_match_it(repository, addresses):
    with refused(Reason.SECRET_NOT_FOUND, f"an entry for {repository}"):
        logins_for(repository, config_of(addresses))


def test_with_an_endpoint_the_entry_must_match_the_endpoint():
    both = config_of("r.test mirror.test:5000 r.test:80")
    assert logins_for("r.test/m", both, endpoint="http://mirror.test:5000") == ["u:mirror.test:5000"]
    assert logins_for("r.test/m", both, endpoint="http://r.test") == ["u:r.test"]
    assert logins_for("r.test:80/m", both, endpoint="http://r.test:80") == ["u:r.test:80"]
    ipv6 = config_of("[::1]:5000 [::1]:5001 [::2]:5000")
    assert logins_for("r.test/m", ipv6, endpoint="http://[::1]:5000") == ["u:[::1]:5000"]
    with refused(Reason.SECRET_NOT_FOUND, "an entry for other.test/m"):
        logins_for("r.test/m", both, endpoint="other.test")


@pytest.mark.parametrize(
    "entry",
    [
        {"username": "_json_key", "password": GOOGLE_KEY},
        {"Username": "_json_key", "Password": GOOGLE_KEY, "auth": ""},
        {
            "username": "old",
            "password": "old",
            "auth": base64.encodebytes(f"_json_key:{GOOGLE_KEY}".encode()).decode(),
        },
        {"auth": base64.b64encode(f"_json_key:{GOOGLE_KEY}".encode()).decode().rstrip("=")},
    ],
)
def test_googles_key_is_a_password_of_several_lines(entry):
    for data in ({".dockerconfigjson": {"auths": {"gcr.io": entry}}}, {".dockercfg": {"gcr.io": entry}}):
        texts = {name: json.dumps(value) for name, value in data.items()}
        assert logins_for("gcr.io/p/m", texts) == [f"_json_key:{GOOGLE_KEY}"]


def test_an_auth_that_is_not_a_login_is_refused():
    with refused(Reason.SECRET_NOT_FOUND, "USER:PASSWORD"):
        logins_for("r.test/m", {".dockerconfigjson": '{"auths": {"r.test": {"auth": "dG9rZW4="}}}'})
