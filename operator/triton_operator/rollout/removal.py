"""Makes it safe to take versions away from under polling servers.

A Python version that vanishes while it loads hangs the server, and a polling server retries a failed load
at every poll. Waiting for a pause is a race, so an interim config first stops naming what is about to go.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from triton_operator.modelconfig import lenient_parse, served_versions
from triton_operator.repository import interim_config
from triton_operator.repository.journal import WHOLE
from triton_operator.repository.record import CONFIG
from triton_operator.repository.store import ModelStore
from triton_operator.repository.survey import outline
from triton_operator.rollout.order import serving_only
from triton_operator.serving.fleet import Fleet


@contextmanager
def safe_removal(
    store: ModelStore, fleet: Fleet | None, name: str, *, keep_config: bool = False, patient: bool = False
) -> Iterator[None]:
    """Surrounds the removal of a version folder, or of WHOLE.

    After an error the interim config stays, for the next attempt. `keep_config` forbids one.
    """
    if fleet and (store.live / name).is_dir() and fleet.polls():
        found = outline(store.live)
        config = lenient_parse(found.config)
        leaving = set(found.versions) if name == WHOLE else {int(name)}
        named = served_versions(config, found.versions) & leaving
        staying = served_versions(config, found.versions.keys() - leaving)
        # A config that names no version also stops a fresh server, so a directory that has loaded gets none.
        loaded = name == WHOLE and fleet.pollers_serve(store.name, named)
        if named and not loaded and not keep_config and (store.live / CONFIG).is_file():
            interim_config.install(store, serving_only(found.config_file, sorted(staying)))
        if staying and (interim_config.is_installed(store) or not named):
            # Under --model-config-name, Triton reads another file than the interim config.
            certain = bool(config.ByteSize()) and not (store.live / "configs").exists()
            fleet.await_handover(store.name, leaving, staying, certain=certain)
        fleet.await_released(store.name, leaving, patient=patient)
    yield
    interim_config.remove(store)
