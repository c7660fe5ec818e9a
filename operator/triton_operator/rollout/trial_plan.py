"""Decides whether a change can have a trial, and what is loaded in it."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from triton_operator.api.spec import Check, Spec
from triton_operator.formats.references import MAX_TEXT_BYTES, SETTINGS
from triton_operator.modelconfig import ModelConfig, backend_of, lenient_parse, served_versions
from triton_operator.repository.record import Revision, content_digest
from triton_operator.rollout.compatibility import without_policy

_WORD = re.compile(r"""[^\s"'=,()]+""")


class Servers(Protocol):
    """The replicas that share the volume, or the mirrors."""

    def polls(self) -> bool | None: ...
    def answers(self) -> bool: ...


def why_no_trials(spec: Spec, *groups: Servers | None) -> str | None:
    """Gives what rules a trial out, whatever the model's files are."""
    servers = [each for each in groups if each]
    if not servers:
        return "no Triton is configured"
    if Check.TRIAL in spec.skip_checks:
        return "spec.skipChecks has Trial"
    if any(each.polls() for each in servers):
        return "a replica does not run with --model-control-mode=explicit"
    if spec.rollback_to and not any(each.answers() for each in servers):
        return "Triton was unreachable during a rollback, whose cause may be what keeps it down"
    return None


def why_not_this_model(name: str, revision: Revision, folder: Path) -> str | None:
    """Gives what rules out a trial of the revision whose files are in `folder`."""
    if not lenient_parse(revision.config).ByteSize():
        return "its config does not parse here"
    inside = "|".join([r"\d+", *map(re.escape, revision.entries())])
    own = re.compile(rf"/{re.escape(name)}/({inside})(?![\w.-])")
    for path, text in _texts(revision, folder):
        for word in (
            word for word in _WORD.findall(text) if name in word and ":/" not in word
        ):  # a URI is no path
            # Settings often record where a model was trained, under its name.
            if path.endswith(SETTINGS):
                found = word.startswith("/") and bool(own.search(word))
            else:
                found = bool(own.search(word) or re.fullmatch(rf"(/[\w.-]+)+/{re.escape(name)}/?", word))
            if found:
                return f"{path} names the model's own folder, so a trial would read the files that are served"
    return None


def _texts(revision: Revision, folder: Path) -> Iterator[tuple[str, str]]:
    yield "the config", revision.config
    for files in revision.entries().values():
        for path, entry in files.items():
            if path.endswith((".py", *SETTINGS)) and entry.size <= MAX_TEXT_BYTES:
                yield path, (folder / path).read_text(encoding="utf-8", errors="replace")


@dataclass(frozen=True)
class TrialPlan:
    versions: tuple[int, ...]
    """Each version that Triton will load or reload, the newest first."""
    staged: frozenset[str]
    """The top-level entries that the trial takes from staging."""
    live: frozenset[str] = frozenset()
    """Those that it shares with the served model."""
    copied: frozenset[str] = frozenset()
    """Those of the served model that Triton would refuse to reach through a link."""


def plan_trial(old: Revision | None, target: Revision, damaged: frozenset[str]) -> TrialPlan:
    """Pure. It names no version if the change gives clients nothing that they do not have already."""
    config, entries = lenient_parse(target.config), set(target.entries())
    served = served_versions(config, target.versions)
    if old is None:
        return TrialPlan(tuple(sorted(served, reverse=True)), frozenset(entries))
    old_config, changed = lenient_parse(old.config), old.lacks(target)
    loaded = served_versions(old_config, old.versions)
    if without_policy(old_config) == without_policy(config) and (
        content_digest(old.shared) == content_digest(target.shared)
    ):
        newly_default = {target.number} - {max(loaded, default=0)}
        served = {
            number for number in served if number not in loaded or str(number) in changed
        } | newly_default
    staged = entries & (changed | damaged)
    live = frozenset({*entries, *target.foreign} - staged)
    copied = live & _must_be_inside(config)
    return TrialPlan(tuple(sorted(served, reverse=True)), frozenset(staged), live - copied, copied)


def _must_be_inside(config: ModelConfig) -> set[str]:
    """Lists the top-level entries with a backend's library, labels or a batching strategy."""
    strategy = config.parameters.get("TRITON_BATCH_STRATEGY_PATH")
    paths = [
        config.runtime or f"libtriton_{backend_of(config)}.so",
        *(output.label_filename for output in config.output),
        *([strategy.string_value] if strategy else []),
    ]
    return {posixpath.normpath(path).partition("/")[0] for path in paths}
