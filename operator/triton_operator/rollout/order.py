"""Orders a change into steps that a live Triton survives. Pure.

A step is a few renames in the model's directory, and the versions that Triton must serve after them. The next
step starts only when that is verified. Triton can segfault when one version loads while a sibling fails, so no
step loads an unproven version together with another. That gives the order:

1. each new version goes in, under the old config;
2. the new config goes in, with the files beside the versions;
3. versions that are no longer retained go out, and those that the config does not serve go in.

Where the new version cannot run under the old config, the whole directory is exchanged instead. After a trial,
no version is unproven, so 1 and 2 are one step and no client meets the new version under the old config.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum, auto

from triton_operator.modelconfig import ModelConfig, edit, lenient_parse, served_versions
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
    """Plans the way from `old` to `new`, which has the source's versions only. The target adds the retained ones.

    The change is `proven` by a trial, in which the `unfit` versions did not load.
    """
    if old is None or not old.versions:
        return replace_whole(old, new, mode)
    old_config, new_config = lenient_parse(old.config), lenient_parse(new.config)
    before, after = old.entries(), new.entries()
    changed = old.lacks(new) | (after.keys() & damaged)
    arriving = [number for number in sorted(new.served) if str(number) in changed]
    idle = [number for number in sorted(new.versions.keys() - new.served) if str(number) in changed]
    unsafe = new.versions[new.number].mixes_rows and batching_level(old_config) > batching_level(new_config)
    # A version must never be served with labels or weights beside it that were made for another.
    beside_differs = any(
        path not in new.shared or new.shared[path].digest != entry.digest
        for path, entry in old.shared.items()
        if path in new.shared or path.partition("/")[0] not in old.foreign
    )
    if arriving and (
        unsafe or beside_differs or CONFIG in damaged or not interchangeable(old_config, new_config)
    ):
        return replace_whole(old, new, mode)

    lower = [number for number in sorted(old.versions) if number < new.number and number not in new.versions]
    misfits = [
        number
        for number in lower
        if number in unfit
        or not same_tensors(old_config, new_config)
        or (
            batching_level(new_config) > batching_level(old_config)
            and (old.versions[number].mixes_rows or str(number) in old.foreign)
        )
    ]
    unwanted = [
        number
        for number in sorted(old.versions)
        if (number > new.number and number not in new.versions)
        or (number in lower and str(number) in damaged)
    ]
    fitting = [number for number in lower if number not in (*misfits, *unwanted)]
    retained = fitting[::-1][: retain - 1] if len(new.versions) == 1 else []
    retired = [number for number in fitting if number not in retained]
    target = _merge(old, new, changed, retained)

    steps = _Steps(old, target, mode)
    if arriving and not proven:
        steps.add_end_of_warmup()
    for number in () if proven else arriving:
        steps.add_version(number, withdraw=unwanted if number == arriving[-1] else [])
    shared = sorted(changed - set(map(str, new.versions)))
    stale = sorted(set(before) - set(after) - set(map(str, old.versions)) - set(old.foreign))
    steps.add_config(
        arriving if proven else [],
        shared,
        [number for number in (*misfits, *unwanted) if number in steps.on_disk],
        stale,
    )
    steps.add_retirement([number for number in retired if number in steps.on_disk])
    if idle:  # last, since the old config might serve them
        steps.steps.append(Step(put=tuple(map(str, idle))))
    touched = {name for step in steps.steps for name in (*step.put, *step.withdraw, *step.tidy)}
    touched |= {CONFIG for step in steps.steps if step.config is not None}
    foreign = tuple(name for name in old.foreign if name not in touched)
    return Change(replace(target, marker=steps.marker, foreign=foreign), tuple(steps.steps))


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
    """Plans a version that failed under the old config again, alone with its own. None if that is no different."""
    same_config = without_policy(lenient_parse(old.config)) == without_policy(lenient_parse(target.config))
    if same_config and content_digest(old.shared) == content_digest(target.shared):
        return None
    return replace_whole(old, target.own_versions, mode)


class _Steps:
    """Follows the directory through the steps so far."""

    def __init__(self, old: Revision, target: Revision, mode: ControlMode) -> None:
        self.steps: list[Step] = []
        self.on_disk = set(old.versions)
        self.marker = old.marker
        self._config = old.config
        self._old, self._target, self._mode = old, target, mode

    def add_end_of_warmup(self) -> None:
        """Drops a warm-up that a trial proved for the old versions only. One that fails can kill the server."""
        text = without_warmup(self._config)
        if text != self._config:
            self._old = replace(self._old, config=text)
            self._add(Step(), text, _marker(self._target, 0) if self._mode is ControlMode.POLL else None)

    def add_version(self, number: int, withdraw: list[int]) -> None:
        previous = self._old.versions.get(number)
        replaces = previous and content_digest(previous.files) != content_digest(
            self._target.versions[number].files
        )
        loaded = served_versions(lenient_parse(self._config), self.on_disk)
        if self._mode is ControlMode.POLL and withdraw:
            # A server may be reloading a higher version unseen, and would hang if that went. Polls take turns,
            # so once it serves this one, that reload is over and the next step can take the others away.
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

    def add_config(
        self, versions: list[int], shared: list[str], withdraw: list[int], stale: list[str]
    ) -> None:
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
    """Rewrites a config's text to say `wanted`. One that does not parse here is left as it is."""
    return text if lenient_parse(text) in (wanted, ModelConfig()) else edit(text, wanted)


def _marker(target: Revision, step: int) -> str:
    return hash_value([target.identity, step])[:16]
