"""Keeps a prepared revision while its trial waits for Triton, so that a retry need not prepare it again."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from pydantic import TypeAdapter, ValidationError

from triton_operator.cancellation import Cancellation
from triton_operator.prepare.run import Prepared, PrepareRequest
from triton_operator.release import releases
from triton_operator.repository import files, stored_tests
from triton_operator.repository.digest import hash_value
from triton_operator.repository.record import CONFIG
from triton_operator.repository.survey import compare


@dataclass(frozen=True)
class _Kept:
    request: str
    prepared: Prepared


@cache
def _adapter() -> TypeAdapter[_Kept]:
    return TypeAdapter(_Kept)


def _digest(request: PrepareRequest) -> str:
    return hash_value([repr(request), releases()])


def keep(request: PrepareRequest, prepared: Prepared) -> None:
    files.write_atomically(
        request.store.prepared, _adapter().dump_json(_Kept(_digest(request), prepared)).decode()
    )


def take(request: PrepareRequest, cancel: Cancellation) -> Prepared | None:
    """Gives what was kept for the same request, if its files are intact. It can be taken once."""
    store = request.store
    try:
        text = store.prepared.read_bytes()
    except FileNotFoundError:
        return None
    store.prepared.unlink()
    with suppress(ValidationError):
        kept = _adapter().validate_json(text)
        if kept.request != _digest(request) or stored_tests.lacks_files(store, request.spec.tests):
            return None
        if kept.prepared.staged:
            _, drift = compare(store.staged, kept.prepared.revision, rehash=False, cancel=cancel)
            if drift.strays or drift.damaged - {CONFIG}:
                return None
        return kept.prepared
    return None
