"""The repairs that need no source, so that they work while S3 is down. Pure."""

from dataclasses import replace

from triton_operator.pipeline.steps import Change
from triton_operator.repository.journal import Step
from triton_operator.repository.record import CONFIG, Revision
from triton_operator.repository.survey import Drift


def plan_mending(revision: Revision, drift: Drift) -> Change | None:
    """One broken version stops a fresh server from serving any, and a stray one can take the traffic."""
    lost = {
        number
        for number, version in revision.versions.items()
        if str(number) in drift.damaged and number != revision.number and version.origin != revision.origin
    }
    withdrawn = tuple(sorted({*drift.strays, *map(str, lost)}))
    config = revision.config_file if CONFIG in drift.damaged else None
    if not withdrawn and config is None:
        return None
    versions = {number: version for number, version in revision.versions.items() if number not in lost}
    foreign = tuple(name for name in revision.foreign if name not in withdrawn)
    return Change(
        replace(revision, versions=versions, foreign=foreign), (Step(withdraw=withdrawn, config=config),)
    )
