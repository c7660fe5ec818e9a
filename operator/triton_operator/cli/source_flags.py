"""The flags with which `sync` and `render` read sources, as the user who runs them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from triton_operator.cli import options

if TYPE_CHECKING:
    from triton_operator.sources.access import AccessPolicy


@dataclass(frozen=True)
class SourceFlags:
    """The keys that sources must be signed with, and the defaults for s3:// sources."""

    trusted_keys: options.TrustedKeys = None
    s3_endpoint: options.S3Endpoint = None
    s3_region: options.S3Region = None
    s3_ca_file: options.S3CaFile = None

    @property
    def policy(self) -> "AccessPolicy":
        """The manifests are the user's own, so they may name any endpoint and any local file."""
        from triton_operator.sources.access import AccessPolicy

        return AccessPolicy(
            self.s3_endpoint,
            self.s3_region,
            self.s3_ca_file,
            trust_endpoints=True,
            local_files=True,
            trusted_keys=self.trusted_keys,
        )
