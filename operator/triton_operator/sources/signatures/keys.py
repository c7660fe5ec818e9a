"""Reads trusted public keys from a Secret's entries or from a folder."""

import base64
import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from triton_operator.repository.record import Revision, Signer

SUFFIX = ".pub"

_PEM_BLOCK = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----([^-]*)")
_HASH_OF_CURVE = {"secp256r1": hashes.SHA256(), "secp384r1": hashes.SHA384(), "secp521r1": hashes.SHA512()}


@dataclass(frozen=True)
class TrustedKey:
    """A public key whose signatures are accepted."""

    name: str
    """The name of the key's file, or of its entry in a Secret."""
    pem: str

    @property
    def fingerprint(self) -> str:
        """The SHA-256 of the key as openssl writes it, which is how model-signing identifies a key."""
        return hashlib.sha256(self.pem.encode()).hexdigest()

    def has_signed(self, message: bytes, signature: bytes) -> bool:
        key = serialization.load_pem_public_key(self.pem.encode())
        assert isinstance(key, ec.EllipticCurvePublicKey)
        try:
            key.verify(signature, message, ec.ECDSA(_HASH_OF_CURVE[key.curve.name]))
        except InvalidSignature:
            return False
        return True


@dataclass(frozen=True)
class Trust:
    """The keys of which one must have signed a source. With no keys, every source is refused."""

    keys: tuple[TrustedKey, ...]
    description: str
    """Sentences for a message: where the keys come from, and why any file there was not taken."""

    def accepts(self, signer: Signer | None) -> bool:
        return signer is not None and any(key.fingerprint == signer.fingerprint for key in self.keys)

    def untrusted_versions(self, revision: Revision) -> list[int]:
        """Lists the versions that none of the keys signed. An ensemble without a source has nothing to sign."""
        return [
            number
            for number, version in sorted(revision.versions.items())
            if (version.origin or version.files) and not self.accepts(version.signer)
        ]

    def narrowed_by(self, other: "Trust") -> "Trust":
        """Returns the keys that both trust, so that a resource can never add to the administrator's keys."""
        theirs = {key.fingerprint for key in other.keys}
        return Trust(
            tuple(key for key in self.keys if key.fingerprint in theirs),
            f"{self.description} {other.description} The key must be in both.",
        )


def trust_in(files: Mapping[str, str], place: str) -> Trust:
    """Trusts the keys in these files' texts. A file that is no usable key is described, and spoils no other."""
    keys: list[TrustedKey] = []
    problems = []
    for name, text in sorted(files.items()):
        try:
            keys += [TrustedKey(name, pem) for pem in _public_keys(text)]
        except ValueError as problem:
            problems.append(f"{name} is not used, because {problem}.")
    names = ", ".join(dict.fromkeys(key.name for key in keys))
    held = f"trusts {names}" if keys else f"has no public key under a name that ends in {SUFFIX}"
    return Trust(tuple(keys), " ".join([f"{place} {held}.", *problems]))


def trust_in_folder(folder: Path) -> Trust:
    """Trusts the keys in the folder of --trusted-keys, which may be a mounted Secret or ConfigMap."""
    place, files = "The folder of --trusted-keys", {}
    try:
        for path in folder.iterdir():
            if path.name.endswith(SUFFIX) and not path.name.startswith("."):
                # While the kubelet removes an entry, its link leads nowhere.
                with suppress(FileNotFoundError, IsADirectoryError):
                    files[path.name] = path.read_bytes().decode(errors="replace")
    except OSError as error:
        return Trust((), f"{place} cannot be read: {error.filename}: {error.strerror}.")
    return trust_in(files, place)


def _public_keys(text: str) -> list[str]:
    """Returns each key in a file as canonical PEM. The ValueError for any other file never quotes its text."""
    blocks = _PEM_BLOCK.findall(text.replace("\0", ""))  # PowerShell's > writes UTF-16
    kinds = {kind for kind, _ in blocks}
    if any("PRIVATE" in kind for kind in kinds):
        raise ValueError(
            "it is a private key. Remove it, and give the output of: openssl ec -in FILE -pubout"
        )
    if "PUBLIC KEY" in kinds:
        return [_canonical(body) for kind, body in blocks if kind == "PUBLIC KEY"]
    if "CERTIFICATE" in kinds:
        raise ValueError("it is a certificate. Give the output of: openssl x509 -in FILE -pubkey -noout")
    raise ValueError("it has no line -----BEGIN PUBLIC KEY-----")


def _canonical(body: str) -> str:
    try:
        key = serialization.load_der_public_key(base64.b64decode(body))
    except (ValueError, UnsupportedAlgorithm):
        raise ValueError("its key is damaged or cut short") from None
    if not (isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name in _HASH_OF_CURVE):
        raise ValueError("model-signing takes only elliptic-curve keys on P-256, P-384 or P-521")
    return key.public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    ).decode()
