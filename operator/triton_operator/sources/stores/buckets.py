"""What S3, Google Cloud Storage and Azure have in common."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import partial

from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError, Reason, StallingError
from triton_operator.limits import Limits
from triton_operator.sources import paths
from triton_operator.sources.http.client import HttpError
from triton_operator.sources.store import RemoteFile, Resolved, Store


class BucketStore(Store):
    """A store of objects under keys, in which a URI names one object or a prefix."""

    options = frozenset({"endpoint", "version_id"})

    @abstractmethod
    def describe(self, key: str) -> RemoteFile:
        """Makes one attempt to get an object's size and ETag. An object that only marks a folder counts as missing."""

    @abstractmethod
    def page(self, prefix: str, token: str | None) -> tuple[list[RemoteFile], str | None]:
        """Makes one attempt to list a page. Returns its objects, with paths below the prefix, and the next token."""

    def resolve(self, limits: Limits, cancel: Cancellation) -> Resolved:
        source, refusal = self.source, HttpError(404)
        if source.key and not source.key.endswith("/"):
            try:
                file = self.client.query("an object's description", lambda: self.describe(source.key))
                return Resolved([file], single=True, revision=source.version_id or file.etag)
            except HttpError as error:
                refusal = error
        if source.version_id and refusal.status in (400, 404, 405):
            raise StallingError(
                Reason.SOURCE_NOT_FOUND,
                f"{source.shown} is not an object with the version {source.version_id}. "
                "Check source.uri and source.versionId.",
            )
        # The prefix is listed even after a denial, because S3 may answer 403 to a HEAD of a key that does not exist.
        denial = refusal if refusal.status in (401, 403) else None
        return Resolved(self.walk(limits), piecemeal=True, denial=denial)

    def walk(self, limits: Limits) -> Iterator[RemoteFile]:
        """Treats the URI as a folder, and yields every object below it, including the markers of folders."""
        key = self.source.key
        prefix, token, seen = key if key.endswith("/") or not key else f"{key}/", None, 0
        while seen <= limits.max_files + paths.MAX_SKIPPED:
            try:
                files, token = self.client.query("a listing", partial(self._checked_page, prefix, token))
            except HttpError as refusal:
                raise self.explain_listing(refusal) from None
            yield from files
            if not token:
                return
            seen += max(len(files), 1000)
        raise paths.too_many_files(limits, self.source.shown)

    def explain_listing(self, refusal: HttpError) -> ModelError:
        return self.explain(refusal, self.source.shown)

    def _checked_page(self, prefix: str, token: str | None) -> tuple[list[RemoteFile], str | None]:
        files, following = self.page(prefix, token)
        sound = all(
            file.size >= 0 and file.key.startswith(prefix) and file.etag.isascii() and file.etag.isprintable()
            for file in files
        )
        if not sound or (following and following == token):
            raise ValueError
        return files, following
