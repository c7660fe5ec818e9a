from dataclasses import replace

import pytest

from tests.support.revisions import resource, revision
from triton_operator.errors import Reason, StallingError, TransientError
from triton_operator.reconcile.observe import Observation, SourceView
from triton_operator.reconcile.plan import (
    DropCandidate,
    Refuse,
    Repair,
    Resume,
    Update,
    UpToDate,
    Wait,
    Withdraw,
    plan,
)
from triton_operator.reconcile.retries import POLICIES, longest_delay
from triton_operator.repository.record import Candidate, Failure, Record, Rollout, spec_digest
from triton_operator.repository.survey import Drift
from triton_operator.sources.listing import Listing

NOW = 1000.0
PLAIN, EDITED = resource(), resource(retainVersions=3)
REQUESTED = resource(annotations={"triton-operator.dev/requestedAt": "now"})
CURRENT = revision({1: "a", 2: "b"}, spec_digest=spec_digest(PLAIN.spec))
TARGET = revision({2: "b", 3: "c"}, spec_digest=CURRENT.spec_digest)
DOWN = SourceView(error=TransientError(Reason.SOURCE_UNREACHABLE, "down"))
GONE = SourceView(error=StallingError(Reason.SOURCE_NOT_FOUND, "gone"))
HUGE = SourceView(error=StallingError(Reason.LIMIT_EXCEEDED, "too many files"))
REFUSAL = Failure("key", Reason.TEST_FAILED, "a test failed")


def listed(fingerprint, single_object=False):
    return SourceView(listing=Listing((), (), single_object, fingerprint))


def aged(seconds, fingerprint="c"):
    listing = Listing((), (), False, fingerprint, age=seconds)
    return {"source": SourceView(listing=listing), "min_age": 5}


def published(**facts):
    intact = Observation(
        record=Record("default/m", CURRENT),
        current=CURRENT,
        has_directory=True,
        deployed=True,
        source=listed("b"),
    )
    return replace(intact, **facts)


def unfinished(undoing=False, **facts):
    record = Record("default/m", CURRENT, Rollout(TARGET, (), undoing=undoing))
    return replace(Observation(record=record, source=listed("c")), **facts)


def uploading(**facts):
    return published(**{"source": listed("c"), "quiet_seconds": 30} | facts)


def damage(*names):
    return Drift(frozenset(names))


def stalled(reason, message, generation=1):
    condition = {"reason": reason, "message": message, "observedGeneration": generation}
    conditions = [
        condition | {"type": "Ready", "status": "False"},
        condition | {"type": "Stalled", "status": "True"},
    ]
    return resource({"conditions": conditions})


CASES = {
    "idle": (PLAIN, published(), UpToDate, "holds"),
    "a field that changes no file": (resource(interval="1h", deletionPolicy="Retain"), published(), UpToDate, ""),
    "no source": (PLAIN, published(source=SourceView()), UpToDate, ""),
    "source down": (PLAIN, published(source=DOWN), UpToDate, ""),
    "source deleted": (PLAIN, published(source=GONE), UpToDate, ""),
    "reverted after a refusal": (PLAIN, published(refusal=REFUSAL), UpToDate, ""),
    "new": (PLAIN, Observation(source=listed("a"), quiet_seconds=30), Update, "nothing is published"),
    "edited": (EDITED, published(), Update, "the spec changed"),
    "overwritten": (PLAIN, published(source=listed("c")), Update, "the source changed"),
    "damage that a repair left": (PLAIN, published(drift=damage("2")), Update, "2 changed on the volume"),
    "incomplete": (PLAIN, published(deployed=False), Update, "incomplete"),
    "a refusal that has lapsed": (EDITED, published(refusal=REFUSAL), Update, ""),
    "a refusal that stands": (EDITED, published(refusal=REFUSAL, refusal_applies=True), Refuse, "TestFailed"),
    "a rival": (PLAIN, Observation(rival="other/m"), Refuse, "NameConflict"),
    "new, source deleted": (PLAIN, Observation(source=GONE), Refuse, "SourceNotFound"),
    "edited, source down": (EDITED, published(source=DOWN), Wait, "SourceUnreachable"),
    "damaged, source down": (PLAIN, published(source=DOWN, drift=damage("2")), Wait, "SourceUnreachable"),
    "a listing that is refused": (PLAIN, published(source=HUGE), Refuse, "LimitExceeded"),
    "an outage after a refusal": (
        stalled("TestFailed", REFUSAL.message), published(source=DOWN, refusal=REFUSAL), Refuse, "TestFailed"),
    "an outage after a refusal that the status has shortened": (
        stalled("TestFailed", "a [...] failed"), published(source=DOWN, refusal=REFUSAL), Refuse, "TestFailed"),
    "an outage after a refusal whose content was replaced": (
        stalled("TestFailed", "on a replica"), published(source=DOWN, refusal=replace(REFUSAL, superseded=True)),
        UpToDate, ""),
    "a candidate": (PLAIN, published(source=listed("c"), candidate=Candidate("id", TARGET)), Update, "source"),
    "a candidate, then a typo": (
        EDITED, published(source=GONE, candidate=Candidate("id", TARGET)), DropCandidate, "the spec changed"),
    "a candidate, then overwritten": (
        PLAIN, published(source=listed("d"), candidate=Candidate("id", TARGET)), DropCandidate, "source changed"),
    "an outage after a refusal of an earlier spec": (
        stalled("TestFailed", REFUSAL.message, 0), published(source=DOWN, refusal=REFUSAL), UpToDate, ""),
    "an outage after a refused listing": (stalled("LimitExceeded", "x"), published(source=DOWN), Refuse, "Limit"),
    "an outage after a later release's reason": (stalled("Novel", "x"), published(source=DOWN), UpToDate, ""),
    "a member is missing": (
        PLAIN, published(members_error=TransientError(Reason.DEPENDENCY_NOT_READY, "")), Wait, "DependencyNotReady"),
    "a member no longer fits": (
        PLAIN, published(members_error=StallingError(Reason.INVALID_CONFIG, "")), Refuse, "InvalidConfig"),
    "an upload": (PLAIN, uploading(), Wait, "upload"),
    "an upload that has ended": (PLAIN, uploading(listing_unchanged_since=NOW - 30), Update, "the source changed"),
    "one object": (PLAIN, uploading(source=listed("c", single_object=True)), Update, ""),
    "an upload, and an edit": (EDITED, uploading(), Update, ""),
    "an upload, and the annotation": (REQUESTED, uploading(), Update, ""),
    "new, and just uploaded": (PLAIN, Observation(**aged(1)), Wait, "upload"),
    "new, just uploaded, and the annotation": (REQUESTED, Observation(**aged(1)), Wait, "upload"),
    "new, and uploaded a while ago": (PLAIN, Observation(**aged(5)), Update, ""),
    "new, and of a kind that appears at once": (PLAIN, Observation(**aged(None)), Update, ""),
    "new, and dated in the future": (PLAIN, Observation(**aged(0), listing_unchanged_since=NOW - 5), Update, ""),
    "just uploaded, and an edit": (EDITED, published(**aged(1)), Wait, "upload"),
    "just uploaded, and the annotation": (REQUESTED, published(**aged(1)), Update, ""),
    "just uploaded and published, and an edit": (EDITED, published(**aged(1, "b")), Update, ""),
    "just uploaded and refused": (EDITED, published(**aged(1), refusal=REFUSAL, refusal_applies=True), Refuse, ""),
    "just uploaded and prepared": (PLAIN, published(**aged(1), candidate=Candidate("id", TARGET)), Update, ""),
    "a rollback": (resource(rollbackTo=1), published(source=SourceView(), restorable=(1, 2)), Update, "spec"),
    "a rollback to nothing": (resource(rollbackTo=3), published(restorable=(1, 2)), Refuse, "RevisionNotFound"),
    "a test's file is gone": (PLAIN, published(lost_test_files=True), Update, "read again"),
    "new damage": (EDITED, published(source=None, drift=damage("2"), newly_changed=True), Repair, "2 changed"),
    "new timestamps": (PLAIN, published(source=None, newly_changed=True), Repair, "timestamps"),
    "interrupted": (PLAIN, unfinished(), Resume, "version 3"),
    "interrupted, source down": (PLAIN, unfinished(source=DOWN), Resume, ""),
    "interrupted, then edited": (EDITED, unfinished(), Withdraw, "the spec changed"),
    "interrupted, then overwritten": (PLAIN, unfinished(source=listed("d")), Withdraw, "the source changed"),
    "interrupted in a withdrawal": (PLAIN, unfinished(undoing=True), Withdraw, "was being withdrawn"),
    "interrupted, and a file is gone": (PLAIN, unfinished(lost_in_rollout=("3/model.py",)), Withdraw, "3/model.py"),
}  # fmt: skip


@pytest.mark.parametrize(("model", "seen", "kind", "why"), CASES.values(), ids=CASES)
def test_each_situation_gets_its_decision(model, seen, kind, why):
    decision = plan(model, seen, NOW)
    assert type(decision) is kind
    assert why in decision.why


@pytest.mark.parametrize(
    ("interval", "since", "seconds"), [("5m", None, 30), ("5m", NOW - 10, 20), ("15s", NOW - 10, 5)]
)
def test_an_upload_is_given_the_settle_time_or_the_interval_if_that_is_shorter(interval, since, seconds):
    assert plan(resource(interval=interval), uploading(listing_unchanged_since=since), NOW).seconds == seconds


@pytest.mark.parametrize(("age", "since", "seconds"), [(0, None, 5), (2.5, None, 3), (0, NOW - 4, 1)])
def test_a_first_pull_waits_until_the_newest_file_or_the_listing_is_old_enough(age, since, seconds):
    assert plan(PLAIN, Observation(**aged(age), listing_unchanged_since=since), NOW).seconds == seconds


@pytest.mark.parametrize(
    ("drift", "withdrawn", "restores_config", "versions"),
    [
        (damage("config.pbtxt"), (), True, [1, 2]),
        (damage("1"), ("1",), False, [2]),
        (Drift(strays=frozenset({"9", "2-old"})), ("2-old", "9"), False, [1, 2]),
        (damage("1", "2", "config.pbtxt"), ("1",), True, [2]),
    ],
)
def test_a_repair_restores_the_config_and_takes_out_what_cannot_be_served(
    drift, withdrawn, restores_config, versions
):
    change = plan(PLAIN, published(drift=drift, newly_changed=True), NOW).change
    (step,) = change.steps
    assert (step.withdraw, step.config) == (withdrawn, CURRENT.config if restores_config else None)
    assert list(change.target.versions) == versions


@pytest.mark.parametrize(
    "facts",
    [{"drift": damage("2")}, {"drift": damage("1", "2", "config.pbtxt"), "has_directory": False}],
    ids=["the newest version", "the whole directory"],
)
def test_what_only_the_source_can_restore_is_left_to_an_update(facts):
    assert plan(PLAIN, published(newly_changed=True, **facts), NOW).change is None
    assert type(plan(PLAIN, published(**facts), NOW)) is Update


def test_every_reason_has_a_retry_policy():
    assert set(POLICIES) == set(Reason)


@pytest.mark.parametrize(
    ("reason", "interval", "delay"),
    [(Reason.LOAD_PENDING, 300, 30), (Reason.LOAD_PENDING, 5, 5), (Reason.CHECKSUM_MISMATCH, 300, 300)],
)
def test_only_cheap_retries_come_sooner_than_the_interval(reason, interval, delay):
    assert longest_delay(reason, interval) == delay
