"""Decides which endpoint a source is read from, and as whom. Tenants are kept apart here."""

import os
import re
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from triton_operator.api.secret import Secret
from triton_operator.api.spec import Source
from triton_operator.errors import Reason, StallingError
from triton_operator.sources.secrets import Settings, parse_settings, read_mounted, read_secret

REGION = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_ENDPOINT = re.compile(
    r"(?:(?P<scheme>https?)://)?(?P<host>(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[[0-9a-f:]+\])"
    r"(?::(?P<port>\d{1,5}))?(?P<path>/[\w/.~-]*)?",
    re.ASCII | re.IGNORECASE,
)
_DEFAULT_PORTS = {"http": 80, "https": 443}
_AWS = "https://s3.amazonaws.com"
AWS_ENDPOINT = re.compile(r"https://s3(\.(?P<region>[a-z]{2}(-[a-z]+)+-\d))?\.amazonaws\.com")
# Not AWS_ROLE_ARN: in the environment it belongs to IRSA, which botocore handles.
_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_ENDPOINT_URL_S3",
    "AWS_ENDPOINT_URL",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
)


@dataclass(frozen=True)
class AccessPolicy:
    """The operator's flags."""

    endpoint: str | None = None
    region: str | None = None
    ca_file: Path | None = None
    secret_dir: Path | None = None
    """A mounted default Secret, read again on each use."""
    allowed_endpoints: tuple[str, ...] = ()
    allowed_buckets: tuple[str, ...] = ()
    shared_identity: bool = True
    trust_endpoints: bool = False
    """The manifest's author owns the process's identity, as on the command line."""


@dataclass(frozen=True)
class Access:
    """With no keys, and unless anonymous, botocore's chain supplies the identity."""

    endpoint: str | None = None
    """None is AWS."""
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


def resolve_access(source: Source, secret: Secret | None, policy: AccessPolicy) -> Access:
    """`secret` is the one that the source refers to, if it refers to any."""
    reference = source.secret_ref
    theirs = read_secret(secret, reference.key if reference else None) if secret else Settings()
    ours = _operator_settings(policy)
    chosen = (source.endpoint or "").strip() or theirs.endpoint
    endpoint = _normalise(chosen, https=theirs.https) if chosen else ours.endpoint
    _require_allowed(endpoint or _AWS, source.bucket, policy, ours.endpoint)
    at_home = endpoint == ours.endpoint or bool(not ours.endpoint and AWS_ENDPOINT.fullmatch(endpoint or ""))

    borrowed = not (theirs.access_key or theirs.anonymous)
    if borrowed:
        _require_lendable(theirs, ours, policy, foreign_endpoint=None if at_home else endpoint)
    keys = ours if borrowed else theirs
    role = theirs if theirs.role_arn else keys
    # Addressing changes the host that is asked, so a borrower has no say in it.
    addressing = ours if at_home and (borrowed or theirs.virtual_hosts is None) else theirs
    return Access(
        endpoint=endpoint,
        region=_region((source.region or "").strip() or theirs.region or ours.region),
        access_key=keys.access_key,
        secret_key=keys.secret_key,
        session_token=keys.session_token,
        role_arn=role.role_arn,
        external_id=role.external_id,
        anonymous=keys.anonymous,
        ca=theirs.ca or ours.ca,
        verify=theirs.verify and (ours.verify or not at_home),
        virtual_hosts=addressing.virtual_hosts,
        identity=f"Secret {secret.name}" if secret and not borrowed else Access.identity,
    )


def check_policy(policy: AccessPolicy) -> None:
    """For start-up: later, a mistake here would be reported on every tenant's resources."""
    _region(_operator_settings(policy).region)


def _operator_settings(policy: AccessPolicy) -> Settings:
    """Flags, then the default Secret, then the AWS_* variables."""
    variables = parse_settings({name: os.environ.get(name, "") for name in _VARIABLES}, "The environment")
    mounted = read_mounted(policy.secret_dir) if policy.secret_dir else Settings()
    keys = mounted if mounted.access_key else variables
    endpoint = policy.endpoint or mounted.endpoint or variables.endpoint
    ca_file = policy.ca_file or (None if mounted.ca else os.environ.get("AWS_CA_BUNDLE"))
    return replace(
        mounted,
        access_key=keys.access_key,
        secret_key=keys.secret_key,
        session_token=keys.session_token,
        endpoint=_normalise(endpoint, https=mounted.https) if endpoint else None,
        region=policy.region or mounted.region or variables.region,
        ca=_read_ca(Path(ca_file)) if ca_file else mounted.ca,
    )


def _read_ca(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise StallingError(
            Reason.SECRET_NOT_FOUND,
            f"Cannot read the CA file {path}: {error.strerror}. Check --s3-ca-file and AWS_CA_BUNDLE.",
        ) from None


def _normalise(endpoint: str, *, https: bool) -> str:
    """One spelling for each endpoint, and nothing in it that could disguise its host."""
    match = _ENDPOINT.fullmatch(endpoint.strip())
    if not match or int(match["port"] or 0) > 65535:
        # Not quoted, since it may hold a password.
        raise StallingError(
            Reason.INVALID_CONFIG,
            "The S3 endpoint is not valid. Write it as https://HOST or http://HOST:PORT, "
            "with no user name, password or query.",
        )
    scheme = (match["scheme"] or ("https" if https else "http")).lower()
    port = int(match["port"] or _DEFAULT_PORTS[scheme])
    suffix = "" if port == _DEFAULT_PORTS[scheme] else f":{port}"
    return f"{scheme}://{match['host'].lower()}{suffix}{(match['path'] or '').rstrip('/')}"


def _region(region: str | None) -> str | None:
    if region and not REGION.fullmatch(region):
        raise StallingError(Reason.INVALID_CONFIG, "The S3 region is not valid. Write it like eu-west-1.")
    return region


def _require_allowed(endpoint: str, bucket: str, policy: AccessPolicy, own_endpoint: str | None) -> None:
    # The path is left out, or https://*.example.com would match https://other.test/.example.com.
    scheme, _, host = endpoint.split("/")[:3]
    spellings = [host, f"{scheme}//{host}"]
    spellings += [f"{spelling}:{_DEFAULT_PORTS[scheme[:-1]]}" for spelling in spellings if ":" not in host]
    patterns = ["/".join(pattern.lower().split("/")[:3]).rstrip("/") for pattern in policy.allowed_endpoints]
    if patterns and not any(fnmatchcase(name, pattern) for name in spellings for pattern in patterns):
        raise _denied(
            f"The endpoint {endpoint} is not allowed. Use one of {', '.join(policy.allowed_endpoints)}, "
            "or ask the administrator to add it with --allowed-endpoint."
        )
    if policy.allowed_buckets and not any(fnmatchcase(bucket, glob) for glob in policy.allowed_buckets):
        raise _denied(
            f"The bucket {bucket} is not allowed. Ask the administrator to add it with --allowed-bucket."
        )
    # The store would take the endpoint's path for the bucket.
    has_path = endpoint != f"{scheme}//{host}"
    if policy.allowed_buckets and has_path and endpoint not in (own_endpoint, *policy.allowed_endpoints):
        raise _denied(
            f"The endpoint {endpoint} has a path, which could name a bucket that is not allowed. Remove the path, "
            "or ask the administrator to add that whole URL with --allowed-endpoint."
        )


def _require_lendable(
    theirs: Settings, ours: Settings, policy: AccessPolicy, *, foreign_endpoint: str | None
) -> None:
    fix = "Set source.secretRef to a Secret with its own keys, or with anonymous: 'true' for a public bucket."
    if not policy.shared_identity:
        raise _denied(f"The operator's identity is not shared (--no-shared-identity). {fix}")
    if policy.trust_endpoints:
        return
    if foreign_endpoint:
        raise _denied(
            f"The operator's identity is never used against {foreign_endpoint}, an endpoint that the "
            f"resource or its Secret chose. {fix}"
        )
    if (ours.verify and not theirs.verify) or theirs.ca not in (None, ours.ca):
        raise _denied(
            "The operator's identity is never used with TLS checks that a Secret turned off or with a CA "
            f"that it supplied. {fix}"
        )


def _denied(message: str) -> StallingError:
    return StallingError(Reason.ACCESS_DENIED, message)
