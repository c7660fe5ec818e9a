"""The endpoint and the credentials with which a source is read, and the administrator's restrictions on both."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class AccessPolicy:
    """The administrator's settings for all sources. The endpoint, the region and the default Secret apply to S3."""

    endpoint: str | None = None
    region: str | None = None
    ca_file: Path | None = None
    secret_dir: Path | None = None
    """The folder of the mounted default Secret. It is read on each use, so that its keys can be rotated."""
    allowed_endpoints: tuple[str, ...] = ()
    allowed_buckets: tuple[str, ...] = ()
    shared_identity: bool = True
    trust_endpoints: bool = False
    """Whether the operator's credentials may go to any endpoint. True for commands that a user runs as themselves."""
    local_files: bool = False
    """Whether a source may be a path on this machine. Only `sync` and `render` allow that, and `run` has no flag."""
    own_namespace: str | None = None
    own_secrets: tuple[str, ...] = ()
    """The Secrets that hold the operator's own credentials, each as NAMESPACE/NAME."""
    trusted_keys: Path | None = None
    """The folder of public keys of which one must have signed every source. It is read on each use."""


@dataclass(frozen=True)
class RegistryVersion:
    """The version of a registered model that a models:/ URI named when the registry was asked."""

    number: str
    location: str
    """Where its files are: a bucket's URI if `in_bucket` is set, and otherwise a path in MLflow's artifact proxy."""
    identity: str
    """Differs from that of every other version, even one with the same number."""
    in_bucket: bool = False


@dataclass(frozen=True)
class Access:
    """The endpoint and the credentials for one source.

    If it has no credentials and is not anonymous, the store's library looks for the operator's own identity.
    """

    endpoint: str | None = None
    """None stands for AWS's own endpoints."""
    region: str | None = None
    access_key: str | None = field(default=None, repr=False)
    secret_key: str | None = field(default=None, repr=False)
    session_token: str | None = field(default=None, repr=False)
    role_arn: str | None = None
    external_id: str | None = field(default=None, repr=False)
    anonymous: bool = False
    ca: str | None = field(default=None, repr=False)
    verify: bool = True
    virtual_hosts: bool | None = None
    identity: str = "the default identity"
    """How messages refer to the credentials."""
    login: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """The credentials of a store other than S3, as pairs of a setting's name and its value."""
    allowed_endpoints: tuple[str, ...] = ()
    """Globs of the endpoints that may be called, also after a redirect. Empty allows all."""
    allowed_hosts: tuple[str, ...] = ()
    """Globs of the hosts that a web server may redirect to. For a web server, --allowed-bucket names hosts."""
    link: str | None = None
    """For a web server, a digest of the URL. Its redirects may lead to a host that any tenant controls."""
    trusted_endpoint: bool = False
    """Whether the endpoint is AWS, or was chosen or allowed by the administrator."""
    own_endpoint: str | None = None
    """The operator's own S3 endpoint. Unlike a tenant's endpoint, it may be a link-local address."""
    registered: RegistryVersion | None = None
    """For a model in a registry, the version to read. The other fields are then those of the place where it lies."""
    files: tuple[tuple[str, "Access"], ...] = ()
    """The Access for each file that the spec names by a URI of its own."""

    def for_file(self, uri: str) -> "Access":
        return dict(self.files).get(uri, self)

    @property
    def reader(self) -> str:
        return "an anonymous reader" if self.anonymous else self.identity
