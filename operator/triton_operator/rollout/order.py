"""Orders a change into steps that a live Triton survives. These functions are pure.

A step is a few renames in the model's directory, and the versions that Triton must serve after them. The next
step starts only when that is verified. Triton can segfault when one version loads while a sibling fails, so no
step loads an untried version together with another. That gives the usual order:

1. each new version goes in, under the old config;
2. the new config goes in, with the files beside the versions;
3. versions that are no longer retained go out, and versions that the config does not serve go in.

After a trial every version is known to load, so 1 and 2 are one step, and no client meets the new version under
the old config. If the new config only promises less than the old one, as when batching goes off, the config goes
in first. If neither config suits both the old and the new version, the whole directory is exchanged.
"""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass, replace
from enum import Enum, auto

from triton_operator.modelconfig import (
    ModelConfig,
    drop_batch_axis,
    edit,
    lenient_parse,
    served_versions,
    signature_of,
)
from triton_operator.repository.digest import hash_value
from triton_operator.repository.journal import WHOLE, Step
from triton_operator.repository.record import CONFIG, Revision, content_digest, with_marker
from triton_operator.rollout.compatibility import (
    batching_level,
    interchangeable,
    same_tensors,
    without_policy,
)
from triton_operator.rollout.warmup import without_warmup


class ControlMode(Enum):
    """How the servers learn of a change: Triton's --model-control-mode."""

    NO_SERVER = auto()
    EXPLICIT = auto()
    POLL = auto()


@dataclass(frozen=True)
class Change:
    """The revision that a rollout ends with, and the steps that lead there."""

    target: Revision
    steps: tuple[Step, ...]


def plan_change(
    old: Revision | None,
    new: Revision,
    damaged: frozenset[str],
    retain: int,
    mode: ControlMode,
    *,
    proven: bool = False,
    unfit: Collection[int] = (),
) -> Change:
    """Plans the steps from `old` to `new`.

    `new` has only the source's versions, and the change's target adds the older versions that are retained.
    `damaged` names the top-level entries to replace even if their content is unchanged. `proven` says that the
    change passed a trial, and `unfit` lists the older versions that did not load in that trial or are not trusted.
    """
    if old is None or not old.versions:
        return replace_whole(old, new, mode)
    changed = old.lacks(new) | (new.entries().keys() & damaged)
    older = _sort_older_versions(old, new, damaged, retain, unfit)
    target = _merge(old, new, changed, older.retained)
    entries = _changed_entries(old, new, changed)
    steps = _Steps(old, target, mode)

    if entries.arriving and (CONFIG in damaged or _shared_files_differ(old, new)):
        return replace_whole(old, new, mode)
    if entries.arriving and _config_can_go_first(old, target, changed, proven=proven):
        steps.add_config([], entries.shared, [*older.misfits, *older.unwanted, *older.retired], entries.stale)
        for number in entries.arriving:
            steps.add_version_under_new_config(number)
    elif entries.arriving and not _runs_under_old_config(old, new):
        return replace_whole(old, new, mode)
    else:
        _add_usual_order(steps, entries, older, proven=proven)
    if entries.idle:  # last, since the old config might serve them
        steps.steps.append(Step(put=tuple(map(str, entries.idle))))
    return steps.change()


def early_removal(
    old: Revision | None, target: Revision, retain: int, untrusted: Collection[int] = ()
) -> str | None:
    """Describes the versions that a change removes although spec.retainVersions has room for them, if any."""
    if old is None or len(target.own_versions.versions) != 1:  # a source with several versions chooses itself
        return None
    expected = sorted((number for number in old.versions if number < target.number), reverse=True)
    removed = sorted(set(expected[: retain - 1]) - target.versions.keys())
    if not removed:
        return None
    new_config = lenient_parse(target.config)
    if removed[-1] in untrusted:
        cause = "no trusted key has signed it"
    elif not same_tensors(_loosened(old, new_config), new_config):
        cause = "the inputs or outputs have changed"
    elif _is_converted_anew(old, target, removed[-1]):
        cause = "the same source has been converted anew"
    elif _shared_files_differ(old, target):
        cause = "the files beside the versions have changed"
    else:
        cause = "it is not known to load and answer correctly under the new config"
    return (
        f"Version {', '.join(map(str, removed))} was removed although spec.retainVersions is {retain}, "
        f"because {cause}. Requests for that version number now fail."
    )


@dataclass(frozen=True)
class _OlderVersions:
    """What becomes of each published version that the source no longer has."""

    retained: list[int]
    retired: list[int]
    """Versions beyond retainVersions."""
    misfits: list[int]
    """Versions that cannot be served under the new config, or that a new conversion of their source replaces."""
    unwanted: list[int]
    """Versions that are damaged, or have a higher number than the new one."""


def _is_converted_anew(old: Revision, new: Revision, number: int) -> bool:
    """Says whether an old version is an earlier conversion of the source that `new` converts otherwise."""
    version = old.versions[number]
    same_files = version.digest == new.versions[new.number].digest
    return bool(new.conversion) and version.origin == new.origin and not same_files


def _sort_older_versions(
    old: Revision, new: Revision, damaged: frozenset[str], retain: int, unfit: Collection[int]
) -> _OlderVersions:
    new_config = lenient_parse(new.config)
    other_tensors = not same_tensors(_loosened(old, new_config), new_config)
    batches_more = batching_level(new_config) > batching_level(lenient_parse(old.config))
    leaving = sorted(old.versions.keys() - new.versions.keys())
    lower = [number for number in leaving if number < new.number]
    packages = new.versions[new.number].packages
    misfits = [
        number
        for number in lower
        if number in unfit
        or other_tensors
        or _is_converted_anew(old, new, number)
        or (packages and old.versions[number].is_for_other_python(packages.python))
        or (batches_more and (old.versions[number].mixes_rows or str(number) in old.foreign))
    ]
    unwanted = [number for number in leaving if number > new.number or str(number) in damaged]
    fitting = [number for number in lower if number not in (*misfits, *unwanted)]
    retained = fitting[::-1][: retain - 1] if len(new.versions) == 1 else []
    retired = [number for number in fitting if number not in retained]
    return _OlderVersions(retained, retired, [each for each in misfits if each not in unwanted], unwanted)


@dataclass(frozen=True)
class _ChangedEntries:
    """The top-level entries of the model's directory that a change puts in or takes out, older versions aside."""

    arriving: list[int]
    """New versions that Triton will serve."""
    idle: list[int]
    """New versions that the version policy leaves unloaded."""
    shared: list[str]
    """New files and folders beside the versions."""
    stale: list[str]
    """Files and folders beside the versions that the source no longer has."""


def _changed_entries(old: Revision, new: Revision, changed: set[str]) -> _ChangedEntries:
    numbers = [number for number in sorted(new.versions) if str(number) in changed]
    stale = old.entries().keys() - new.entries().keys() - set(map(str, old.versions)) - set(old.foreign)
    return _ChangedEntries(
        arriving=[number for number in numbers if number in new.served],
        idle=[number for number in numbers if number not in new.served],
        shared=sorted(changed - set(map(str, new.versions))),
        stale=sorted(stale),
    )


def _add_usual_order(
    steps: "_Steps", entries: _ChangedEntries, older: _OlderVersions, *, proven: bool
) -> None:
    if entries.arriving and not proven:
        steps.add_end_of_warmup()
        for number in entries.arriving:
            steps.add_version(number, withdraw=older.unwanted if number == entries.arriving[-1] else [])
    withdrawn = [number for number in (*older.misfits, *older.unwanted) if number in steps.on_disk]
    steps.add_config(entries.arriving if proven else [], entries.shared, withdrawn, entries.stale)
    steps.add_retirement([number for number in older.retired if number in steps.on_disk])


def _shared_files_differ(old: Revision, new: Revision) -> bool:
    """Says whether a file beside the versions changes or goes. No version may be served with another's labels."""
    return any(
        path not in new.shared or new.shared[path].digest != entry.digest
        for path, entry in old.shared.items()
        if path in new.shared or path.partition("/")[0] not in old.foreign
    )


def _runs_under_old_config(old: Revision, new: Revision) -> bool:
    """Says whether the new version loads and answers correctly until the new config goes in."""
    old_config, new_config = lenient_parse(old.config), lenient_parse(new.config)
    batches_less = batching_level(new_config) < batching_level(old_config)
    return interchangeable(old_config, new_config) and not (
        batches_less and new.versions[new.number].mixes_rows
    )


def _config_can_go_first(old: Revision, target: Revision, changed: set[str], *, proven: bool) -> bool:
    """Says whether the new config only promises less than the old, and goes on serving the current version.

    Only a trial can show that the current version also loads with other parameters.
    """
    old_config, new_config = lenient_parse(old.config), lenient_parse(target.config)
    staying = [number for number in target.versions if str(number) not in changed]
    promises_less = batching_level(new_config) < batching_level(old_config) or (
        batching_level(new_config) == batching_level(old_config) and not same_tensors(old_config, new_config)
    )
    return (
        promises_less
        and (proven or old_config.parameters == new_config.parameters)
        and interchangeable(_loosened(old, new_config), new_config)
        and old.number in served_versions(new_config, staying)
        and not changed & set(map(str, old.versions))
    )


def _loosened(old: Revision, new_config: ModelConfig) -> ModelConfig:
    """Returns the old config without two promises that the new one may drop: batching, and an output's fixed size.

    A version that runs under the old config also runs under the result.
    """
    config = deepcopy(lenient_parse(old.config))
    if config.max_batch_size and not new_config.max_batch_size and signature_of(config).is_known:
        drop_batch_axis(config)
    new_dims = {output.name: output.dims for output in new_config.output}
    for output in config.output:
        if len(dims := new_dims.get(output.name, ())) == len(output.dims):
            output.dims[:] = [-1 if new == -1 else size for size, new in zip(output.dims, dims, strict=True)]
    return config


def _merge(old: Revision, new: Revision, changed: set[str], retained: list[int]) -> Revision:
    """Adds the retained versions to `new`. Files that stay in place keep their recorded mtimes."""
    versions = {number: old.versions[number] for number in sorted(retained)}
    for number, version in new.versions.items():
        versions[number] = (
            version if str(number) in changed else replace(version, files=old.versions[number].files)
        )
    shared = {
        path: entry if path.partition("/")[0] in changed else old.shared[path]
        for path, entry in new.shared.items()
    }
    wanted = {version.origin for version in versions.values()}
    origins = {key: origin for key, origin in (old.origins | new.origins).items() if key in wanted}
    return replace(new, versions=versions, shared=shared, origins=origins)


def replace_whole(old: Revision | None, new: Revision, mode: ControlMode) -> Change:
    """Plans an exchange of the whole directory, and then loads its versions one at a time, the newest first."""
    reloads = old is not None and new.number in old.versions and old.identity != new.identity
    marker = _marker(new, 0) if reloads and mode is ControlMode.POLL else None
    served = sorted(new.served, reverse=True)
    steps: list[Step] = []
    for count in range(len(served) if mode is ControlMode.NO_SERVER else 1, len(served) + 1):
        text = new.config if count == len(served) else serving_only(new.config, served[:count])
        put = () if steps else (WHOLE,)
        steps.append(Step(put, config=with_marker(text, marker), serves=tuple(served[:count]), marker=marker))
    return Change(replace(new, marker=marker, foreign=()), tuple(steps))


def plan_second_try(old: Revision, target: Revision, mode: ControlMode) -> Change | None:
    """Plans to load a version that failed under the old config once more, alone and under the new config.

    Returns None if the config and the files beside the versions are unchanged, so that it would fail again.
    """
    same_config = without_policy(lenient_parse(old.config)) == without_policy(lenient_parse(target.config))
    if same_config and content_digest(old.shared) == content_digest(target.shared):
        return None
    return replace_whole(old, target.own_versions, mode)


class _Steps:
    """Collects the steps of a change, and tracks the versions and the config that the directory has after them."""

    def __init__(self, old: Revision, target: Revision, mode: ControlMode) -> None:
        self.steps: list[Step] = []
        self.on_disk = set(old.versions)
        self.marker = old.marker
        self._config = old.config
        self._old, self._target, self._mode = old, target, mode

    def change(self) -> Change:
        touched = {name for step in self.steps for name in (*step.put, *step.withdraw, *step.tidy)}
        touched |= {CONFIG for step in self.steps if step.config is not None}
        foreign = tuple(name for name in self._old.foreign if name not in touched)
        return Change(replace(self._target, marker=self.marker, foreign=foreign), tuple(self.steps))

    def add_end_of_warmup(self) -> None:
        """Removes the operator's warm-up, which no trial ran on the new version. A failing warm-up can kill Triton."""
        text = without_warmup(self._config)
        if text != self._config:
            self._old = replace(self._old, config=text)
            self._add(Step(), text, _marker(self._target, 0) if self._mode is ControlMode.POLL else None)

    def add_version(self, number: int, withdraw: list[int]) -> None:
        """Puts in an untried version under the old config, so that Triton loads no other version with it."""
        previous = self._old.versions.get(number)
        replaces = previous and content_digest(previous.files) != content_digest(
            self._target.versions[number].files
        )
        loaded = served_versions(lenient_parse(self._config), self.on_disk)
        if self._mode is ControlMode.POLL and withdraw:
            # A polling server may be reloading a higher version, and would hang if its files went. It makes one
            # load at a time, so once it serves the new version, the next step can remove the higher ones.
            self.on_disk.add(number)
            text = serving_only(self._old.config, [number])
            self._add(
                Step(put=(str(number),)),
                text,
                _marker(self._target, len(self.steps)) if replaces else self.marker,
            )
            return
        self.on_disk = (self.on_disk | {number}) - set(withdraw)
        step = Step(put=(str(number),), withdraw=tuple(map(str, withdraw)))
        if self._mode is ControlMode.NO_SERVER:
            self._add(step, self._config, self.marker)
        elif self._mode is ControlMode.POLL and replaces:
            # The marker reloads every served version, so the others sit this step out.
            text = serving_only(self._old.config, sorted({number, max(self.on_disk)}))
            self._add(step, text, _marker(self._target, len(self.steps)))
        else:
            text = self._old_config_with_new_policy()
            served = served_versions(lenient_parse(text), self.on_disk)
            # A wider policy would load idle versions together with the unproven one.
            safe = served & {number, *loaded}
            self._add(
                step, text if safe in (served, set()) else serving_only(text, sorted(safe)), self.marker
            )

    def add_version_under_new_config(self, number: int) -> None:
        self.on_disk.add(number)
        self._add(Step(put=(str(number),)), self._config, self.marker)

    def add_config(
        self, versions: list[int], shared: list[str], withdraw: list[int], stale: list[str]
    ) -> None:
        """Puts in the new config together with these versions and files, unless that would change nothing."""
        if self.steps and not (shared or withdraw or stale) and self._config == self._target.config:
            return
        self.on_disk = (self.on_disk | set(versions)) - set(withdraw)
        now, wanted = (without_policy(lenient_parse(text)) for text in (self._config, self._target.config))
        marker = self.marker
        if shared or stale or now != wanted:
            marker = _marker(self._target, len(self.steps)) if self._mode is ControlMode.POLL else None
        step = Step(put=(*map(str, versions), *shared), withdraw=tuple(map(str, withdraw)), tidy=tuple(stale))
        self._add(step, self._target.config, marker)

    def add_retirement(self, numbers: list[int]) -> None:
        if not numbers:
            return
        self.on_disk -= set(numbers)
        step = Step(withdraw=tuple(map(str, numbers)))
        if set(numbers) & set(self.steps[-1].serves):
            self._add(step, self._config, self.marker)
        else:
            self.steps.append(step)

    def _add(self, step: Step, config: str, marker: str | None) -> None:
        text = with_marker(config, marker) if (config, marker) != (self._config, self.marker) else None
        serves = tuple(sorted(served_versions(lenient_parse(config), self.on_disk)))
        self.steps.append(replace(step, config=text, serves=serves, marker=marker))
        self._config, self.marker = config, marker

    def _old_config_with_new_policy(self) -> str:
        wanted = lenient_parse(self._target.config)
        config = without_policy(lenient_parse(self._old.config))
        if wanted.HasField("version_policy"):
            config.version_policy.CopyFrom(wanted.version_policy)
        return self._target.config if config == wanted else _edited(self._old.config, config)


def serving_only(text: str, numbers: list[int]) -> str:
    """Narrows a config's version policy to these versions."""
    config = without_policy(lenient_parse(text))
    config.version_policy.specific.SetInParent()
    config.version_policy.specific.versions.extend(numbers)
    return _edited(text, config)


def _edited(text: str, wanted: ModelConfig) -> str:
    """Rewrites a config's text to say `wanted`. A text that the operator cannot parse is returned unchanged."""
    return text if lenient_parse(text) in (wanted, ModelConfig()) else edit(text, wanted)


def _marker(target: Revision, step: int) -> str:
    return hash_value([target.identity, step])[:16]
