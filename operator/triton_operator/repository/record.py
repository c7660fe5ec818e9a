"""What the volume remembers about one model. This is a stored format: record_formats.py reads all its versions."""

import re
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

from pydantic import ConfigDict, TypeAdapter, with_config

from triton_operator.api.spec import RELEASE_FIELDS, Format, Spec
from triton_operator.api.tensors import FINE_TOLERANCE, ModelTest
from triton_operator.errors import Reason
from triton_operator.modelconfig import lenient_parse, served_versions
from triton_operator.repository.digest import FileEntry, hash_value
from triton_operator.repository.evaluation_report import EvaluationReport, Figure, Measurement
from triton_operator.repository.tree import Conversion

FORMAT_VERSION = 3
CONFIG = "config.pbtxt"
BYTECODE_CACHE = "__pycache__"
PYTHON_STUB = "triton_python_backend_stub"
"""A program beside the versions, which Triton runs in place of its own."""
VERSION_FOLDER = re.compile(r"0|[1-9][0-9]*")
MARKER_PARAMETER = "TRITON_OPERATOR_REVISION"

Files = dict[str, FileEntry]


def content_digest(files: Files) -> str:
    return hash_value({path: entry.digest for path, entry in files.items()})


def spec_digest(spec: Spec) -> str:
    """Digests what a spec asks to be served. Defaults are left out, so that a new field changes no stored digest."""
    ignored = {"interval", "progress_deadline", "suspend", "deletion_policy", *RELEASE_FIELDS}
    return hash_value(spec.model_dump(mode="json", exclude=ignored, exclude_defaults=True))


def with_marker(config: str, marker: str | None) -> str:
    """Adds a parameter to a config. A polling Triton reports no reload, except by echoing such a parameter."""
    if marker is None:
        return config
    return f'{config}\nparameters {{ key: "{MARKER_PARAMETER}" value {{ string_value: "{marker}" }} }}\n'


@dataclass(frozen=True)
class Origin:
    """A source's files as they were pulled or converted, from which it can be rebuilt without a download."""

    files: Files
    folders: tuple[str, ...] = ()
    single_object: bool = False
    conversion: Conversion | None = None
    source_digest: str | None = None
    """The digest of the source's files before any conversion. Formats 1 and 2 have none."""


@dataclass(frozen=True)
class Packages:
    """The Python packages of a version. wheels.py finds and shares their files."""

    key: str
    """Identifies the requirements, and the Python that they were resolved for."""
    python: str
    wheels: tuple[str, ...]
    """The names of the files, which are among the version's."""
    pins: tuple[str, ...]
    """Each package as NAME==VERSION."""
    linked: bool
    """The wheels may be hard links to those of other versions."""


@dataclass(frozen=True)
class Signer:
    """The trusted key that a source's signature was verified with."""

    key: str
    """The name of its file."""
    fingerprint: str
    left_out: tuple[str, ...] = ()
    """Some of the source's files that were not used, because the signature ignores them."""


@dataclass(frozen=True)
class Version:
    """One numbered folder of a model."""

    digest: str
    """The digest of the source's files. It differs from the digest of `files` if we serve a wrapper around them."""
    files: Files
    origin: str | None = None
    mixes_rows: bool = False
    packages: Packages | None = None
    follows_device: bool = False
    """The version is a trace that was rewritten to follow its device, and has not failed a trial on a GPU."""
    signer: Signer | None = None
    """None if no signature was required when the version was pulled."""

    def is_for_other_python(self, python: str) -> bool:
        return self.packages is not None and self.packages.python != python


@dataclass(frozen=True)
class StoredTest:
    """One of spec.tests. stored_tests.py makes and reads these."""

    definition: str
    """The test as JSON, which is parsed only when the test is run."""
    file: FileEntry | None = None
    """The content of the file that the test names."""


@dataclass(frozen=True)
class ExampleInput:
    """One input of the example request that the status shows."""

    name: str
    data_type: str
    shape: tuple[int, ...]
    data: str | None
    """The values, as a JSON list. None stands for zeros."""


@dataclass(frozen=True)
class Revision:
    """Everything in a model's directory at one time, with where it came from and what is known about it."""

    format: Format
    config: str
    versions: dict[int, Version]
    shared: Files = field(default_factory=dict)
    """The files beside the versions, except the config."""
    marker: str | None = None
    """The value of MARKER_PARAMETER in the config on the volume."""
    foreign: tuple[str, ...] = ()
    """Top-level entries that were adopted. They may be the only copy, and are never deleted."""
    spec_digest: str = ""
    origin: str | None = None
    """The fingerprint of the source's listing."""
    origins: dict[str, Origin] = field(default_factory=dict)
    members: tuple[str, ...] = ()
    """The steps of an ensemble, and the models whose files the config names."""
    callees: tuple[str, ...] = ()
    """The models that its code may send requests to."""
    computes_on_cpu: bool = False
    """The model is Python code that has no use for a GPU, even if Triton gives it one."""
    notes: tuple[str, ...] = ()
    unrun_tests: tuple[str, ...] = ()
    """The names of the tests that the operator could not run itself, and left to Triton."""
    inspection_key: str | None = None
    architecture: str | None = None
    """A digest of the model's graph without its weights, if the config was generated from that graph."""
    tests_origin: str | None = None
    """The fingerprint of the test files that have a URI of their own."""
    trial: str | None = None
    """A note for the status: what the trial showed, or why there was none."""
    answered: str | None = None
    """The kind of requests that a model which only Triton can run answered faultlessly in its trial."""
    pools: tuple[str, ...] = ()
    """The pools that the spec names."""
    tests: tuple[StoredTest, ...] = ()
    """The tests that a replica must pass to count as serving this revision."""
    example: tuple[ExampleInput, ...] = ()
    """A request that the model takes. Without one, the status makes one up from the config."""
    recovered: bool = False
    """The revision was copied back from a mirror after a wipe, and so has no `origins`."""
    evaluated: str | None = None
    """A digest of the settings, the data and the content of the revision's last evaluation."""

    @property
    def number(self) -> int:
        """The version that answers a request which names no version."""
        return max(self.served, default=0)

    @property
    def highest(self) -> int:
        return max(self.versions, default=0)

    @property
    def served(self) -> set[int]:
        return served_versions(lenient_parse(self.config), self.versions) or set(sorted(self.versions)[-1:])

    @property
    def conversion(self) -> Conversion | None:
        """How the version that requests reach was converted from the source's files, if it was."""
        origin = self.origins.get(self.origin or "")
        return origin.conversion if origin else None

    @property
    def source_digest(self) -> str | None:
        origin = self.origins.get(self.origin or "")
        return origin.source_digest if origin else None

    @property
    def config_file(self) -> str:
        return with_marker(self.config, self.marker)

    @property
    def identity(self) -> str:
        """Changes whenever Triton has something new to load."""
        versions = {number: content_digest(version.files) for number, version in self.versions.items()}
        return hash_value([self.config, versions, content_digest(self.shared)])

    @property
    def own_versions(self) -> "Revision":
        """The revision without the versions that it retains from earlier ones."""
        versions = {
            number: version
            for number, version in self.versions.items()
            if number == self.number or (self.origin and version.origin == self.origin)
        }
        origins = {key: origin for key, origin in self.origins.items() if key == self.origin}
        return replace(self, versions=versions, origins=origins)

    def tests_to_pass(self, spec: Spec) -> list[ModelTest]:
        """Returns the spec's tests. If the model computes on the CPU, they keep a CPU's tolerance on every server."""
        return [
            test.model_copy(update={"tolerance": FINE_TOLERANCE})
            if self.computes_on_cpu and test.tolerance is None
            else test
            for test in spec.tests_in_force
        ]

    def entries(self) -> dict[str, Files]:
        """The recorded files by top-level entry, with paths relative to the model's directory."""
        entries = {
            str(number): {f"{number}/{path}": entry for path, entry in version.files.items()}
            for number, version in self.versions.items()
        }
        for path, entry in self.shared.items():
            entries.setdefault(path.partition("/")[0], {})[path] = entry
        return entries

    def digests(self) -> set[str]:
        return {entry.digest for files in self.entries().values() for entry in files.values()}

    def lacks(self, wanted: "Revision") -> set[str]:
        """The top-level entries of `wanted` that are absent here, or have other content."""
        present = self.entries()
        return {
            name
            for name, files in wanted.entries().items()
            if name not in present or content_digest(files) != content_digest(present[name])
        }

    def own_entries(self) -> set[str]:
        """The top-level entries that may be deleted, because the source can supply them again."""
        return {CONFIG, BYTECODE_CACHE, *self.entries()} - set(self.foreign)


@dataclass(frozen=True)
class Placed:
    """One side of a Swap: a file or a folder, or with no inode, the absence of one."""

    inode: int | None
    home: str
    """Where it is kept while it is not in the repository, relative to the operator's folder."""


@dataclass(frozen=True)
class Swap:
    """Replaces one entry of a model's directory."""

    name: str
    """An entry of the model's directory; empty for the directory itself."""
    old: Placed
    new: Placed


@dataclass(frozen=True)
class Stage:
    """Renames, and what Triton must serve after them before the next stage starts."""

    swaps: tuple[Swap, ...]
    serves: tuple[int, ...]
    marker: str | None = None


@dataclass(frozen=True)
class Failure:
    """The last refusal of a change."""

    key: str
    """A digest of everything that the refusal depended on. The change is not retried while this stays the same."""
    reason: Reason
    message: str
    members: tuple[str, ...] = ()
    """The other models that the refused change would have used."""
    superseded: bool = False
    """When the source was last read, it no longer held the refused content."""


@dataclass(frozen=True)
class Entry:
    """One change in a model's history."""

    number: int
    result: Literal["Published", "Restored", "Refused"]
    uri: str | None = None
    source_revision: str | None = None
    time: str | None = None
    version: int | None = None
    digest: str | None = None
    content: str | None = None
    """The identity of what it published, which is its key in `Record.restorable`."""
    reason: Reason | None = None
    id: str | None = None
    """The ID that the change had as a candidate."""
    figures: tuple[Figure, ...] = ()


@dataclass(frozen=True)
class Rollout:
    """The journal of a change that is not yet verified."""

    target: Revision
    stages: tuple[Stage, ...]
    stage: int = 0
    undoing: bool = False
    entry: Entry | None = None
    """The entry that the commit adds to the history. A repair has none."""
    retain: int | None = None
    """spec.retainVersions, by which the commit decides which revisions stay restorable."""


OrderTask = Literal["fetch", "trial", "preview", "rollout"]


@dataclass(frozen=True)
class Assignment:
    """What one mirror is to do with a candidate.

    `preview` has it serve the candidate under a trial's name, and `rollout` makes it the canary.
    """

    id: str
    """A mirror reports its result under this ID. A new ID makes it do the work again."""
    task: OrderTask
    after_trial: bool = True
    trial_key: str = ""


@dataclass(frozen=True)
class PassedTrial:
    """A TrialResult as it is stored."""

    key: str
    """A digest of everything that the result depended on."""
    note: str
    takes_zeros: bool
    answered: str | None = None
    unfit: dict[int, str] = field(default_factory=dict)
    measurements: tuple[Measurement, ...] = ()


@dataclass(frozen=True)
class ProvenChange:
    """A prepared revision that has passed every check, with all that the order of its rollout depends on."""

    revision: Revision
    """It has only the source's versions."""
    after_trial: bool
    """It has passed a trial, or needs none."""
    unfit: tuple[int, ...] = ()
    """The older versions that did not load under its config."""


@dataclass(frozen=True)
class Hold:
    """What lets a candidate that waits for approval be published later, with nothing pulled or tried again."""

    change: ProvenChange
    key: str
    """A digest of what its checks depended on, apart from its own files and spec."""
    entry: Entry
    staged: bool
    generated: bool
    """This field and `staged` are those of the Prepared that the candidate came from."""


@dataclass(frozen=True)
class Candidate:
    """A change that is prepared in staging, and is not published yet. candidates.py keeps it."""

    id: str
    """Depends only on the model's files and the spec."""
    revision: Revision
    """What would be published, with its tests."""
    trials: dict[str, PassedTrial] = field(default_factory=dict)
    """By pool, the trial that the candidate has passed there."""
    assignments: dict[str, Assignment] = field(default_factory=dict)
    """By the name of the mirror."""
    hold: Hold | None = None
    """Set while the candidate waits for approval."""


@with_config(ConfigDict(extra="forbid"))  # here and below: a field that is ignored is lost at the next write
@dataclass(frozen=True)
class Record:
    """All that the volume stores about one model, in one file that is replaced atomically."""

    owner: str
    """The resource, as namespace/name."""
    current: Revision | None = None
    """The published revision."""
    rollout: Rollout | None = None
    failure: Failure | None = None
    previous_signature: str | None = None
    """The digest of the signature before the present one. Going back to it is no breaking change."""
    history: tuple[Entry, ...] = ()
    """Oldest first."""
    restorable: dict[str, Revision] = field(default_factory=dict)
    """The earlier revisions whose files are all kept, oldest first."""
    rolled_back: tuple[int, str] | None = None
    """The highest version that a rollback took away, and its digest. No other content may get its number."""
    candidate: Candidate | None = None
    requested_at: str | None = None
    """The resource's requestedAt annotation. When it changes, mirrors load and test the model again."""
    evaluation: EvaluationReport | None = None
    spare_of: str | None = None
    """The identity of the published revision's own versions, while `originals` has a spare copy of their files."""
    format_version: int = FORMAT_VERSION

    @property
    def revisions(self) -> list[Revision]:
        return [revision for revision in (self.current, self.rollout and self.rollout.target) if revision]


@cache
def adapter() -> TypeAdapter[Record]:
    return TypeAdapter(Record)


def encode(record: Record) -> str:
    return adapter().dump_json(record).decode()
