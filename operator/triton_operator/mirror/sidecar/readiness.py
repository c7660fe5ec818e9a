"""Decides whether a mirror's pod may take traffic. Pure."""

from collections.abc import Mapping

from triton_operator.errors import Reason
from triton_operator.mirror.messages import Holding, Listing

_NOT_OFFERED = "other pods serve it, but the operator does not offer it: see its TritonModel"


def why_not_ready(listing: Listing, models: Mapping[str, Holding], *, was_ready: bool) -> str | None:
    """A pod joins once it serves its pool's models. One that fails everywhere must not keep every pod out.

    It then stays while changes reach it, and gives way only to a pod that has all that it has, so one always stays.
    """
    if was_ready and not listing.outdone:
        return None
    unserved, lacking = set(listing.unserved), []
    for name in (*listing.offered, *listing.held):
        holding, item = models.get(name) or Holding(), listing.offered.get(name)
        has_it = holding.served == item.identity if item else holding.served
        tried = holding.problem and holding.problem.reason is not Reason.SOURCE_UNREACHABLE
        if not (has_it or (name in unserved and (tried or not item))):
            cause = holding.problem.message if holding.problem else None if item else _NOT_OFFERED
            lacking.append(f"{name} ({cause})" if cause else name)
    return f"This pod does not serve {', '.join(sorted(lacking)[:20])}" if lacking else None
