"""Keys, and signatures that the real model-signing makes with them."""

import tempfile
from dataclasses import replace
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

VERIFY = {"verify": {"secretRef": {"name": "keys"}}}


def public_pem(private_key):
    return private_key.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )


class Key:
    def __init__(self, curve=ec.SECP256R1):
        self.private_key = ec.generate_private_key(curve())
        self.public = public_pem(self.private_key).decode()
        self.private = self.private_key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        ).decode()

    def sign(self, files, *, ignore=(), only="", algorithm="sha256", shard_size=None):
        """Returns the files with their model.sig. `only` names a single file to sign in place of the folder."""
        from model_signing import hashing, signing

        hashes = hashing.Config().set_ignored_paths(paths=ignore)
        if shard_size:
            hashes.use_shard_serialization(hashing_algorithm=algorithm, shard_size=shard_size)
        else:
            hashes.use_file_serialization(hashing_algorithm=algorithm)
        with tempfile.TemporaryDirectory() as name:
            model, key, signature = (Path(name, each) for each in ("model", "key", "model.sig"))
            for path, content in files.items():
                (model / path).parent.mkdir(parents=True, exist_ok=True)
                (model / path).write_bytes(content)
            key.write_text(self.private)
            signer = signing.Config().use_elliptic_key_signer(private_key=key)
            signer.set_hashing_config(hashes).sign(model / only, signature)
            return files | {"model.sig": signature.read_bytes()}


RELEASE, OTHER = Key(), Key()


def without(files, *names):
    return {name: content for name, content in files.items() if name not in names}


def trust(pipeline, **keys):
    """Makes these keys the whole of the Secret that VERIFY names."""
    pipeline.secrets["keys"] = {f"{name}.pub": key.public for name, key in keys.items()}


def trust_everywhere(pipeline, **keys):
    """Makes these keys the whole of --trusted-keys."""
    folder = Path(tempfile.mkdtemp(dir=pipeline.root.parent))
    for name, key in keys.items():
        (folder / f"{name}.pub").write_text(key.public)
    pipeline.runtime = replace(pipeline.runtime, policy=replace(pipeline.runtime.policy, trusted_keys=folder))
