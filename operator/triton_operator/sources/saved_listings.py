"""Keeps the listing of a digest or a commit on the volume, so that no later check has to repeat it."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from pydantic import TypeAdapter

from triton_operator.api.spec import Source
from triton_operator.cancellation import Cancellation
from triton_operator.limits import Limits
from triton_operator.release import release
from triton_operator.repository.digest import hash_value
from triton_operator.repository.files import write_atomically
from triton_operator.sources.access import Access
from triton_operator.sources.http.client import HttpError
from triton_operator.sources.listing import Listing, list_source
from triton_operator.sources.registry import open_store, store_of


@dataclass(frozen=True)
class SavedListings:
    """The saved listings of one resource. A file that is lost or damaged only costs a new listing."""

    folder: Path | None = None
    """None saves nothing."""
    owner: str = ""
    """The resource. Another resource with the same model name must show its own right to read the source."""
    refresh: bool = False
    """Whether to list every source again."""

    def list_source(
        self,
        purpose: str,
        source: Source,
        access: Access,
        limits: Limits,
        cancel: Cancellation,
        *,
        drop_unused: bool = False,
        signed: bool = False,
    ) -> Listing:
        """Lists a source, unless it is still at the revision whose listing is saved. `purpose` names the file."""
        list_now = partial(
            list_source, source, access, limits, cancel, drop_unused=drop_unused, signed=signed
        )
        if not (self.folder and store_of(source).immutable):
            return list_now()
        settings = [source.model_dump(mode="json", exclude_defaults=True), drop_unused, signed, repr(limits)]
        key = hash_value([self.owner, access.endpoint, settings, release()])
        path = self.folder / f"{purpose}.json"
        saved = _read(path, key)
        if saved and not self.refresh and _current_revision(source, access) == saved.revision:
            return saved
        listing = list_now()
        if listing != saved:
            with suppress(OSError):  # a full volume must not make the source unreadable
                self.folder.mkdir(parents=True, exist_ok=True)
                write_atomically(path, _adapter().dump_json((key, listing)).decode())
        return listing


def _current_revision(source: Source, access: Access) -> str | None:
    store = open_store(source, access)
    try:
        return store.current_revision()
    except HttpError as refusal:
        raise store.explain(refusal, source.shown) from None


def _read(path: Path, key: str) -> Listing | None:
    try:
        saved_key, listing = _adapter().validate_json(path.read_bytes())
    except (OSError, ValueError):
        return None
    return listing if saved_key == key else None


@cache
def _adapter() -> TypeAdapter[tuple[str, Listing]]:
    return TypeAdapter(tuple[str, Listing])
