"""Key files, and the signatures that the real model-signing makes."""

import base64
import datetime
import json
import textwrap
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from dev.samples import model_manifest
from tests.support.signing import OTHER, RELEASE, Key, public_pem
from tests.support.sources import noise, refused
from triton_operator.api.resource import TritonModel
from triton_operator.cancellation import Cancellation
from triton_operator.controller.key_watch import MAX_READS, KeyWatch
from triton_operator.errors import Reason
from triton_operator.limits import MIB
from triton_operator.sources.signatures.keys import trust_in, trust_in_folder
from triton_operator.sources.signatures.statement import read_statement

BUNDLE = RELEASE.sign({"model.py": b"pass"})["model.sig"]


def read(bundle, key=RELEASE):
    return read_statement(
        bundle, trust_in({"other.pub": OTHER.public, "a.pub": key.public}, "Here"), "model.sig"
    )


def certificate():
    name, day = x509.Name.from_rfc4514_string("CN=release"), datetime.datetime(2020, 1, 1)
    unsigned = x509.CertificateBuilder(name, name, RELEASE.private_key.public_key(), 1, day, day)
    return (
        unsigned.sign(RELEASE.private_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()
    )


@pytest.mark.parametrize(
    ("curve", "options"),
    [
        (ec.SECP256R1, {}),
        (ec.SECP384R1, {"algorithm": "blake2"}),
        (ec.SECP521R1, {"algorithm": "blake3"}),
        (ec.SECP256R1, {"shard_size": MIB + 7}),
        (ec.SECP256R1, {"shard_size": 200_000, "algorithm": "blake2"}),
        (ec.SECP256R1, {"only": "é: 1.bin"}),
    ],
)
def test_each_curve_hash_and_serialisation_admits_only_the_signed_bytes(tmp_path, curve, options):
    key, name, content = Key(curve), "é: 1.bin", noise(2 * MIB + 14)
    statement = read(key.sign({name: content}, **options)["model.sig"], key)
    assert (statement.key.name, list(statement.files)) == ("a.pub", [name])

    def matches(data):
        (tmp_path / "file").write_bytes(data)
        return statement.matches(name, tmp_path / "file", Cancellation())

    flipped = content[:-1] + bytes([content[-1] ^ 1])
    assert matches(content)
    assert not any(map(matches, (flipped, content + b"\0", content[:-1], content[: MIB + 7], b"")))


def test_a_list_of_files_that_was_edited_after_signing_is_refused():
    bundle = json.loads(BUNDLE)
    payload = base64.b64decode(bundle["dsseEnvelope"]["payload"]).replace(b"model.py", b"other.py")
    bundle["dsseEnvelope"]["payload"] = base64.b64encode(payload).decode()
    with refused(Reason.SIGNATURE_INVALID, "names the key a.pub, but does not verify"):
        read(json.dumps(bundle).encode())


def test_a_signature_by_another_key_is_refused_with_the_fingerprint_that_the_tool_gave_it():
    hint = json.loads(BUNDLE)["verificationMaterial"]["publicKey"]["hint"]
    assert read(BUNDLE).key.fingerprint == hint
    with refused(Reason.SIGNATURE_INVALID, "not trusted", hint[:12], "Here trusts a.pub, other.pub."):
        read(BUNDLE, Key())


@pytest.mark.parametrize(
    "bundle",
    [b"", b"\xff", b"[]", b"{}", BUNDLE[:-9], b"[" * 100_000, b'{"dsseEnvelope": 1}'],
    ids=["empty", "binary", "list", "object", "cut short", "nested", "no envelope"],
)
def test_a_file_that_is_no_signature_is_refused(bundle):
    with refused(Reason.SIGNATURE_INVALID, "is not an OpenSSF model signature"):
        read(bundle)


@pytest.mark.parametrize(
    "saved",
    [
        RELEASE.public.replace("\n", "\r\n").encode("utf-8-sig"),
        RELEASE.public.replace("\n", "\r\n").encode("utf-16"),
        textwrap.indent(f"The release key\n{RELEASE.public}", "    ").rstrip().encode(),
        RELEASE.public.replace("\n", " ").encode(),
        (OTHER.public + RELEASE.public).encode(),
    ],
    ids=["BOM and CRLF", "UTF-16", "indented", "folded by YAML", "two keys"],
)
def test_a_key_is_read_however_it_was_saved_also_through_the_links_of_a_mounted_secret(tmp_path, saved):
    (tmp_path / "..2030_01_01").mkdir()
    (tmp_path / "..2030_01_01/a.pub").write_bytes(saved)
    (tmp_path / "..data").symlink_to("..2030_01_01")
    for name in ("a.pub", "withdrawn.pub"):
        (tmp_path / name).symlink_to(f"..data/{name}")
    assert read_statement(BUNDLE, trust_in_folder(tmp_path), "model.sig").key.name == "a.pub"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (RELEASE.private, "it is a private key"),
        (RELEASE.private + RELEASE.public, "it is a private key"),
        (certificate(), "openssl x509"),
        (RELEASE.public[:80], "damaged"),
        (public_pem(ed25519.Ed25519PrivateKey.generate()).decode(), "P-256"),
        (Key(ec.SECP256K1).public, "P-256"),
        ("ecdsa-sha2-nistp256 AAAA", "BEGIN PUBLIC KEY"),
    ],
    ids=["private", "pair", "certificate", "cut short", "Ed25519", "other curve", "SSH"],
)
def test_a_file_that_is_no_usable_key_is_named_with_the_cause_and_spoils_no_other(text, cause):
    trust = trust_in({"bad.pub": text, "good.pub": OTHER.public}, "Here")
    assert [key.name for key in trust.keys] == ["good.pub"]
    with refused(Reason.SIGNATURE_INVALID, "bad.pub is not used", cause) as caught:
        read_statement(BUNDLE, trust, "model.sig")
    assert RELEASE.private.splitlines()[1] not in caught.value.message


def test_many_secrets_take_turns_and_a_change_of_each_is_noticed_once():
    reads, metadata, count = [], {"resourceVersion": "1"}, 2 * MAX_READS + 1
    watch = KeyWatch(SimpleNamespace(find=lambda path: reads.append(path) or {"metadata": metadata}), None)
    for number in range(2 * count):
        manifest = model_manifest(f"m{number}", "s3://models/m/")
        manifest["spec"]["source"]["verify"] = {"secretRef": {"name": f"keys{number % count}"}}
        watch.follow(TritonModel.model_validate(manifest))
    metadata["resourceVersion"] = "2"
    woken = []
    for _ in range(6):
        reads.clear()
        woken += watch.changed_resources()
        assert len(reads) <= MAX_READS
    assert sorted(woken) == sorted(f"default/m{number}" for number in range(2 * count))
