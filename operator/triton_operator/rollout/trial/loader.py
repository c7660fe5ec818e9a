"""Builds the folders of a trial, and has one replica load them."""

from copy import deepcopy
from pathlib import Path

from google.protobuf import json_format

from triton_operator.api.spec import Format
from triton_operator.cancellation import Cancellation
from triton_operator.errors import StallingError
from triton_operator.inspection.exchanges import Packed
from triton_operator.modelconfig import ModelConfig, lenient_parse
from triton_operator.modelconfig.rendering import with_name_and_version
from triton_operator.repository import network_folders, trial_folders
from triton_operator.repository.record import CONFIG, Revision
from triton_operator.repository.store import ModelStore
from triton_operator.rollout.trial.external_data import external_data
from triton_operator.rollout.trial.names import TrialNames, without_our_warmup
from triton_operator.rollout.trial.own_paths import LOCATOR_CONFIG, LOCATOR_SOURCE, OwnPaths, find_own_paths
from triton_operator.rollout.trial_plan import TrialPlan
from triton_operator.triton import loading
from triton_operator.triton.errors import Refused
from triton_operator.triton.fleet import Fleet
from triton_operator.triton.inference import infer
from triton_operator.triton.load_queue import Load, LoadAttempt
from triton_operator.triton.loading import Expectation
from triton_operator.triton.replica import Replica


class TrialLoader:
    """Loads the versions of a revision, and copies of the ensembles above it, under names that no client uses."""

    def __init__(
        self, store: ModelStore, fleet: Fleet, revision: Revision, plan: TrialPlan, cancel: Cancellation
    ) -> None:
        self._store, self._fleet, self._cancel = store, fleet, cancel
        self._revision, self._plan = without_our_warmup(revision), plan
        # The served revision, which an evaluation asks, has nothing new to try.
        self._names = TrialNames(store, fleet, revision, "change" if plan.versions else "served")
        self._found: OwnPaths | None = None

    def name_of(self, version: int, *, cold: bool = False) -> str:
        return self._names.of(version, cold=cold)

    def name_for(self, content: object) -> str:
        return trial_folders.name_for(self._store.name, content)

    def create_folder(self, replica: Replica, name: str, version: int) -> None:
        """Creates the folder for a version's trial, in which paths to the model's own folder lead to the trial's."""
        store, plan = self._store, self._plan
        network_folders.provide(store, self._revision, self._cancel)
        rewritten = self._own_paths(replica).files_for(name)
        runs_own_code = self._revision.format in (Format.PYTHON, Format.PYFUNC, Format.PYTORCH)
        # Any other model is given its version's folder whole, which a backend accepts as a link.
        links_files = (runs_own_code or rewritten) and not (store.repository / name).is_dir()
        trial_folders.create(
            store,
            name,
            self._cancel,
            staged=plan.staged,
            live={entry for entry in plan.live if (store.live / entry).exists()},
            copied=plan.copied,
            unlinked=external_data(self._revision, version, self._locate) if links_files else (),
            written={path: content for path, content in rewritten.items() if path != CONFIG},
            writable=runs_own_code,
            label=self._names.content_of(name),
        )
        self._names.clear(replica, name)

    def load_version(
        self, replica: Replica, name: str, version: int, attempt: LoadAttempt | None, *, cold: bool
    ) -> None:
        """Loads a version from a trial's folder, unless an earlier pass has loaded it."""
        networks = network_folders.needed_by(self._store.name, self._revision)
        self._fleet.load_networks(replica, networks, self._cancel, attempt)
        if version in replica.ready_versions(name):
            return
        own_paths = self._own_paths(replica)
        config = own_paths.config_for(name, lenient_parse(self._revision.config))
        if config.ByteSize():
            if cold:
                config.ClearField("model_warmup")
            self._load(replica, name, version, _as_json(config, name, version), attempt)
            return
        # The config has fields of a newer Triton, so the operator cannot turn it into JSON.
        text = own_paths.files_for(name).get(CONFIG, self._revision.config.encode()).decode()
        with trial_folders.with_config(self._store, name, with_name_and_version(text, name, version)):
            self._load(replica, name, version, None, attempt)

    def load_ensemble(self, replica: Replica, name: str, version: int, config: ModelConfig) -> None:
        trial_folders.create(self._store, name, self._cancel, empty=[str(version)])
        try:
            self._load(replica, name, version, _as_json(config, name, version), None)
        except StallingError:
            # Triton 2.51 reports that it cannot read a member's config, and serves the ensemble all the same.
            if version not in replica.ready_versions(name):
                raise

    def _load(
        self, replica: Replica, name: str, version: int, config: str | None, attempt: LoadAttempt | None
    ) -> None:
        load = Load(name, self._fleet.load_timeout, self._cancel, config, attempt)
        loading.command(replica, Expectation(name, (version,), self._names.content_of(name)), load)

    def _locate(self, path: str) -> Path:
        is_new = path.partition("/")[0] in self._plan.staged
        return (self._store.staged if is_new else self._store.live) / path

    def _own_paths(self, replica: Replica) -> OwnPaths:
        self._found = self._found or find_own_paths(
            self._store.name,
            self._revision,
            self._locate,
            lambda folders: self._find_repository(replica, folders),
        )
        return self._found

    def _find_repository(self, replica: Replica, folders: list[str]) -> set[str] | None:
        """Asks a server which of these folders are its repository. Returns None if it has no Python backend."""
        name = self.name_for("locator")
        trial_folders.create(self._store, name, self._cancel, written={"1/model.py": LOCATOR_SOURCE})
        try:
            self._load(replica, name, 1, _as_json(LOCATOR_CONFIG, name, 1), None)
            answer = infer(replica, name, 1, [Packed.of("folders", "BYTES", [len(folders)], folders)])
        except (StallingError, Refused):
            return None
        return {folder for folder, found in zip(folders, answer["found"].values(), strict=True) if found}


def _as_json(config: ModelConfig, name: str, version: int) -> str:
    named = deepcopy(config)
    named.name = name
    named.ClearField("response_cache")  # repeated requests must reach the model, to be timed or compared
    named.version_policy.specific.versions[:] = [version]
    return json_format.MessageToJson(named, preserving_proto_field_name=True)
