"""Finds the keys that a resource's source must be signed with, and judges published revisions by those keys."""

from triton_operator.api.resource import TritonModel
from triton_operator.api.secret import SecretRef
from triton_operator.errors import ModelError, Reason
from triton_operator.reconcile.environment import ControlPlane
from triton_operator.repository.record import Revision
from triton_operator.sources.access import AccessPolicy
from triton_operator.sources.signatures.keys import SUFFIX, Trust, trust_in, trust_in_folder


def read_trust(resource: TritonModel, policy: AccessPolicy, control_plane: ControlPlane) -> Trust | None:
    """Returns the keys that are trusted now, or None if no signature is required.

    Raises a ModelError only if it cannot be known what the Secret holds. A Secret that is gone trusts no key.
    """
    ours = trust_in_folder(policy.trusted_keys) if policy.trusted_keys else None
    reference = resource.spec.keys_secret
    theirs = _trust_in_secret(reference, resource.metadata.namespace, control_plane) if reference else None
    return ours.narrowed_by(theirs) if ours and theirs else ours or theirs


def _trust_in_secret(reference: SecretRef, namespace: str, control_plane: ControlPlane) -> Trust:
    place = f"The Secret {reference.name!r} of source.verify.secretRef"
    try:
        entries = control_plane.secret(reference.name).data
    except ModelError as error:
        if error.reason is not Reason.SECRET_NOT_FOUND:
            raise
        return Trust((), f"{place} does not exist in namespace {namespace}.")
    if not reference.key:
        return trust_in({name: text for name, text in entries.items() if name.endswith(SUFFIX)}, place)
    if reference.key not in entries:
        return Trust((), f"{place} has no entry {reference.key!r}.")
    return trust_in({reference.key: entries[reference.key]}, place)


def why_untrusted(revision: Revision, trust: Trust | None, subject: str) -> str | None:
    """Explains why one of a revision's versions does not count as signed. Returns None if all count as signed.

    The version that requests reach comes first, and `subject` is its name in the message.
    """
    if not (trust and (untrusted := trust.untrusted_versions(revision))):
        return None
    number = revision.number
    if number not in untrusted:
        number, subject = untrusted[-1], f"The retained version {untrusted[-1]}"
    if not (signer := revision.versions[number].signer):
        return f"{subject} was pulled before a signature was required, and has not been verified."
    key = f"{signer.key} (fingerprint {signer.fingerprint[:12]})"
    return f"{subject} was signed by {key}, which is no longer trusted. {trust.description}"
