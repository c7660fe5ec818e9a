"""Reads a model.sig: a Sigstore bundle whose DSSE envelope holds a signed list of files and their digests.

Nothing in the list is parsed until a trusted key has verified the envelope.
"""

import base64
import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from blake3 import blake3

from triton_operator.cancellation import Cancellation
from triton_operator.errors import Reason, StallingError
from triton_operator.limits import MIB
from triton_operator.sources.signatures.keys import Trust, TrustedKey

_PAYLOAD_TYPE = b"application/vnd.in-toto+json"
_PREDICATE_TYPE = "https://model_signing/signature/v1.0"
_HASHES: dict[str, Callable[[], Any]] = {
    "sha256": hashlib.sha256,
    "blake2b": hashlib.blake2b,
    "blake3": blake3,
}
# model-signing skips these when it verifies, whatever the signature says.
GIT_PATHS = (".git", ".gitattributes", ".github", ".gitignore")
_MAX_SIGNATURES = 8
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_SIGN_AGAIN = "Sign the model again with `model_signing sign key`, version 1.0 or later."


def signature_invalid(message: str) -> StallingError:
    return StallingError(Reason.SIGNATURE_INVALID, message)


@dataclass(frozen=True, order=True)
class _Shard:
    """A range of a file, and its digest. A file that was hashed whole has one shard, with no end."""

    start: int
    end: int | None
    digest: str


@dataclass(frozen=True)
class Statement:
    """What a trusted key has signed."""

    key: TrustedKey
    files: dict[str, list[_Shard]]
    algorithm: str
    ignored: frozenset[str]
    """The files and folders that the signer declared to be no part of the model."""

    def ignores(self, name: str) -> bool:
        return name not in self.files and is_below(name, self.ignored)

    def matches(self, name: str, path: Path, cancel: Cancellation) -> bool:
        """Says whether the file at `path` has exactly the bytes that were signed under `name`."""
        size = path.stat().st_size
        with path.open("rb") as file:
            for shard in sorted(self.files[name]):
                end, digest = size if shard.end is None else shard.end, _HASHES[self.algorithm]()
                for offset in range(shard.start, min(end, size), MIB):
                    cancel.check()
                    digest.update(file.read(min(MIB, end - offset)))
                if (file.tell(), digest.hexdigest()) != (end, shard.digest):
                    return False
            return file.tell() == size


def is_below(name: str, places: frozenset[str]) -> bool:
    """Says whether a path is one of `places`, or lies in a folder that is."""
    return not places.isdisjoint(map(str, PurePosixPath(name, "x").parents))


def read_statement(bundle: bytes, trust: Trust, subject: str) -> Statement:
    """Verifies a model.sig, and returns what it states. `subject` names the file in messages."""
    try:
        parsed = json.loads(bundle)
        envelope = parsed["dsseEnvelope"]
        payload = base64.b64decode(envelope["payload"])
        signatures = [base64.b64decode(each["sig"]) for each in envelope["signatures"][:_MAX_SIGNATURES]]
        hint = str((parsed["verificationMaterial"].get("publicKey") or {}).get("hint"))
    except _MALFORMED:
        raise signature_invalid(f"{subject} is not an OpenSSF model signature. {_SIGN_AGAIN}") from None
    # DSSE signs the payload together with its type, so a signature that was made for another purpose fails here.
    message = b"DSSEv1 %d %b %d %b" % (len(_PAYLOAD_TYPE), _PAYLOAD_TYPE, len(payload), payload)
    key = next((key for key in trust.keys for each in signatures if key.has_signed(message, each)), None)
    if key is None:
        raise _untrusted(hint, trust, subject)
    try:
        return _parse(json.loads(payload), key)
    except _MALFORMED:
        raise signature_invalid(
            f"{subject} was signed by {key.name}, but is no list of a model's files. {_SIGN_AGAIN}"
        ) from None


def _untrusted(hint: str, trust: Trust, subject: str) -> StallingError:
    """Explains why no key verified. The bundle's hint at its key is not signed, and is used for nothing else."""
    if named := next((key for key in trust.keys if key.fingerprint == hint), None):
        return signature_invalid(
            f"{subject} names the key {named.name}, but does not verify with it. {_SIGN_AGAIN}"
        )
    if re.fullmatch(r"[0-9a-f]{64}", hint):
        cause = f"was signed by a key that is not trusted (fingerprint {hint[:12]})"
    else:
        cause = "was not signed by a trusted key. Certificate chains and Sigstore's keyless signatures are not checked"
    return signature_invalid(
        f"{subject} {cause}. {trust.description} Sign the model with a trusted key, or add its public key."
    )


def _parse(statement: Any, key: TrustedKey) -> Statement:
    predicate = statement["predicate"]
    method, algorithm = predicate["serialization"]["method"], predicate["serialization"]["hash_type"]
    if statement["predicateType"] != _PREDICATE_TYPE or algorithm not in _HASHES:
        raise ValueError
    files: dict[str, list[_Shard]] = {}
    for resource in predicate["resources"]:
        name, shard = resource["name"], _Shard(0, None, resource["digest"])
        if method == "shards":
            name, start, end = name.rsplit(":", 2)
            shard = _Shard(int(start), int(end), shard.digest)
        if name == ".":  # a single file was signed, and only the subject has its name
            name = statement["subject"][0]["name"]
        files.setdefault(name, []).append(shard)
    ignored = frozenset([*GIT_PATHS, *predicate["serialization"].get("ignore_paths", ())])
    return Statement(key, files, algorithm, ignored)
