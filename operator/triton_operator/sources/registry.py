"""Finds the store that a URI's scheme names."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from triton_operator.api.secret import Secret
from triton_operator.api.spec import Source
from triton_operator.errors import ModelError, Reason, StallingError
from triton_operator.sources.access import Access, AccessPolicy, RegistryVersion
from triton_operator.sources.store import Store
from triton_operator.sources.stores.logins import is_operators_secret

_REGISTRY = {
    "s3": "s3.store",
    "hf": "hub",
    "http": "web",
    "https": "web",
    "oci": "oci.store",
    "gs": "gcs",
    "az": "azure",
    "models": "mlflow.store",
    "file": "local",
}
_S3_ENDPOINT = "MLFLOW_S3_ENDPOINT_URL"


def store_of(source: Source) -> type[Store]:
    """Returns the class of the store that holds a source, and refuses any field that this store does not take.

    A store's module is imported on first use, so that only the libraries that are needed get loaded.
    """
    kind: type[Store] = importlib.import_module(
        f"triton_operator.sources.stores.{_REGISTRY[source.scheme]}"
    ).STORE
    for option in ("endpoint", "region", "version_id", "requester_pays"):
        if getattr(source, option) and option not in kind.options:
            name = Source.model_fields[option].alias
            scheme = source.scheme + (":/" if source.in_registry else "://")
            raise StallingError(
                Reason.INVALID_CONFIG, f"source.{name} does not apply to {scheme}. Remove it."
            )
    return kind


def open_store(
    source: Source, access: Access, revision: str | None = None, *, for_download: bool = False
) -> Store:
    """Makes the Store that reads a source's files. For a model in a registry, that may be a bucket's store."""
    if access.registered and access.registered.in_bucket:
        source = _in_bucket(source, access.registered)
    return store_of(source)(source, access, revision, for_download=for_download)


def resolve_access(source: Source, secret: Secret | None, policy: AccessPolicy) -> Access:
    """Decides the endpoint and the credentials with which to read a source. `secret` is its source.secretRef.

    For a model in a registry, that means asking the registry where the files are. The Access holds the answer, so
    that the listing and the download read one version, however its alias moves meanwhile.
    """
    if secret and not policy.shared_identity and is_operators_secret(secret, policy):
        raise StallingError(
            Reason.ACCESS_DENIED,
            f"Secret {secret.name} is the operator's own, and the operator's identity is not shared. Name a Secret "
            "with other credentials, or ask the administrator for --shared-identity (tenants.sharedIdentity).",
        )
    access = store_of(source).resolve_access(source, secret, policy)
    if not (access.registered and access.registered.in_bucket):
        return access
    with naming_the_version(source, access):
        bucket = resolve_beside_registry(_in_bucket(source, access.registered), secret, policy)
    return replace(bucket, registered=access.registered)


def resolve_beside_registry(source: Source, secret: Secret | None, policy: AccessPolicy) -> Access:
    """Decides the Access for another store, from the part of a registry's Secret that is not MLflow's own."""
    if secret:
        data = {name: value for name, value in secret.data.items() if not name.startswith("MLFLOW_")}
        if endpoint := secret.data.get(_S3_ENDPOINT):
            data["AWS_ENDPOINT_URL_S3"] = endpoint
        # A CA alone is the registry's. It must not keep the bucket from being read with the operator's identity.
        secret = replace(secret, data=data) if data.keys() - {"ca.crt"} else None
    policy = replace(policy, endpoint=policy.endpoint or os.environ.get(_S3_ENDPOINT) or None)
    return resolve_access(source, secret, policy)


@contextmanager
def naming_the_version(source: Source, access: Access) -> Iterator[None]:
    """Adds to an error about a registered model's files which version they are, and in which bucket."""
    try:
        yield
    except ModelError as error:
        if not (version := access.registered):
            raise
        place = f", at {_in_bucket(source, version).shown}" if version.in_bucket else ""
        raise type(error)(
            error.reason, f"{source.shown} is version {version.number}{place}. {error.message}"
        ) from None


def _in_bucket(source: Source, version: RegistryVersion) -> Source:
    return source.model_copy(update={"uri": version.location, "endpoint": None})
