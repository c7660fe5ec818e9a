"""Redirects that are signed for a range, rate limits, token services that fail, and folder markers."""

import json
import time
from dataclasses import replace

import pytest
import requests

from dev.process import wait_until
from dev.proxy import Fault, Proxy
from dev.samples import python_scaler
from dev.stores.fake import Answer, Fake, as_json, in_range
from tests.support.models import UNTRIED, message, reason
from tests.support.sources import contents, noise, refused
from tests.support.stores import *  # noqa: F403
from triton_operator.api.spec import Source
from triton_operator.cancellation import Cancellation
from triton_operator.errors import Reason
from triton_operator.limits import MIB, Limits
from triton_operator.repository.digest import PART_SIZE
from triton_operator.sources.access import Access
from triton_operator.sources.fetch import fetch
from triton_operator.sources.http.client import HttpError
from triton_operator.sources.listing import list_source
from triton_operator.sources.registry import open_store
from triton_operator.sources.stores import azure_identity, gcs

PARTS = {"weights.bin": noise(MIB) * 41}
LIMITED = Fault(429, reply_headers={"retry-after": "120"})


@pytest.fixture
def hub(shelves):
    """A Hub with a large file, whose CDN is another host."""
    shelf = shelves("hf")
    shelf.put(PARTS)
    with Proxy(shelf.server.endpoint) as shelf.cdn:
        shelf.server.cdn = shelf.cdn.endpoint
        yield shelf


def calls(hub):
    """Counts the requests to the resolver, the CDN's refusals and the ranges that the CDN sent."""
    # A pull does not wait for a refusal's body, so the proxy may not have counted it yet.
    wait_until(lambda: all(asked.bytes_sent for asked in hub.cdn.requests))
    refusals = sum(asked.bytes_sent == len("Auth failed: invalid range") for asked in hub.cdn.requests)
    resolved = sum("/resolve/" in asked.path for asked in hub.proxy.requests)
    return resolved, refusals, len(hub.cdn.requests) - refusals


def test_the_hubs_redirect_is_asked_for_without_a_range_and_serves_every_part(hub):
    assert hub.pull() == PARTS
    assert calls(hub) == (2, 0, 6)


def test_a_cdn_that_needs_a_signature_for_each_range_is_read_in_two_ranges(hub):
    hub.server.signs_any_range = False
    assert hub.pull() == PARTS
    assert calls(hub) == (3, 1, 2)


def test_a_redirect_that_expires_during_a_pull_is_asked_for_again(hub):
    def expire(asked):
        if asked.headers["range"].startswith(f"bytes={5 * PART_SIZE}-"):
            wait_until(lambda: sum(each.bytes_sent for each in hub.cdn.requests) >= 5 * PART_SIZE)
            hub.server.signature = "later"

    hub.cdn.hook = expire
    assert hub.pull() == PARTS
    assert calls(hub) == (4, 1, 6)


def test_a_pull_that_a_limit_stopped_is_resumed_even_from_a_cache_without_ranges(hub, clock):
    def pull():
        options = {"local": (), "limits": Limits(), "cancel": Cancellation()}
        return fetch(*hub.listing(), hub.folder / "w", progress=lambda done, _: seen.append(done), **options)

    def limit_the_last_part(asked):
        if asked.headers["range"].startswith(f"bytes={5 * PART_SIZE}-"):
            wait_until(lambda: (hub.folder / "w/journal").read_text().count(f", {PART_SIZE}, ") == 5)
            return LIMITED
        return None

    seen, hub.cdn.hook = [], limit_the_last_part
    with refused(Reason.SOURCE_RATE_LIMITED):
        pull()
    clock.skip(121)
    hub.cdn.requests.clear()
    hub.cdn.inject(Fault(request_headers={"range": None}))
    assert contents(pull()) == PARTS
    assert [asked.headers["range"] for asked in hub.cdn.requests] == [f"bytes={40 * MIB}-{41 * MIB - 1}"]
    assert seen[-1] == 41 * MIB


def test_a_range_that_arrives_with_no_length_and_no_position_is_not_taken_for_the_whole_file(shelves):
    """A proxy that streams replies may drop both headers. The file has no checksum to expose misplaced bytes."""
    shelf, content, ranges = shelves("https"), noise(2 * PART_SIZE + MIB), []

    def answer(asked):
        ranges.append(asked.headers["range"])
        honest = in_range(asked, content, {"etag": '"1"'})
        return Answer(200, honest.body, {"etag": '"1"'}, sized=False) if len(ranges) in (2, 3) else honest

    shelf.server.answer = answer
    pulled = shelf.pull(uri=f"{shelf.server.endpoint}/m.bin")
    assert pulled == {"m.bin": content}
    assert ranges[:3] == ["bytes=0-511", f"bytes=0-{PART_SIZE - 1}", None]


def test_a_limit_of_the_host_that_a_link_redirects_to_holds_up_no_other_link(shelves, clock):
    """Otherwise a tenant with a server of their own could stop all models behind a link shortener for an hour."""
    shelf = shelves("https")
    shelf.put({"a": b"a"})
    with Proxy(shelf.server.endpoint) as elsewhere:
        elsewhere.inject(LIMITED)
        redirect = Fault(302, reply_headers={"location": elsewhere.endpoint})
        shelf.proxy.inject(redirect, when=lambda asked: "leads=away" in asked.path)
        for _ in range(2):
            with refused(Reason.SOURCE_RATE_LIMITED, elsewhere.endpoint):
                shelf.pull(uri=f"{shelf.uri}&leads=away")
        assert (len(shelf.proxy.requests), len(elsewhere.requests)) == (1, 1)
    assert shelf.pull() == {"a": b"a"}


def test_a_limited_model_stays_ready_and_is_updated_afterwards(pipeline, shelves, clock):
    shelf = shelves("hf")
    shelf.put(python_scaler(2))
    pipeline.credentials = shelf.secret
    pipeline.publish("m", shelf.uri, **UNTRIED)
    shelf.put(python_scaler(3))
    shelf.proxy.inject(LIMITED, times=1)
    limited = pipeline.again("m")
    assert limited.holds("Ready")
    assert limited.condition("SourceAvailable").reason == "SourceRateLimited"

    shelf.proxy.requests.clear()
    other = pipeline.apply("other", shelf.uri, **UNTRIED)
    assert (reason(other), other.holds("Stalled"), shelf.proxy.requests) == ("SourceRateLimited", False, [])
    assert "rate limit" in message(other)
    clock.skip(121)
    assert pipeline.again("m").version == 2


def test_a_429_that_asks_for_a_moment_or_states_no_time_is_retried(shelves):
    shelf, times = shelves("https"), []
    shelf.put({"a": b"a"})

    def limit_once(asked):
        times.append(time.time())
        # The second request is the download, which goes on retrying even on a slow machine.
        return Fault(429, reply_headers={"retry-after": "0.3"}) if len(times) == 2 else None

    shelf.proxy.hook = limit_once
    assert shelf.pull() == {"a": b"a"}
    assert times[2] > times[1] + 0.3
    shelf.proxy.inject(Fault(429))
    with refused(Reason.SOURCE_RATE_LIMITED):
        shelf.pull()
    shelf.proxy.clear()
    assert shelf.pull() == {"a": b"a"}


@pytest.mark.parametrize("kind", ["oci artifact", "gs"])
def test_the_limit_of_a_token_service_is_honoured(shelves, monkeypatch, clock, kind):
    shelf = shelves(kind)
    shelf.put({"a": b"a"})
    shelf.server.requests.clear()
    with monkeypatch.context() as patch:
        patch.setattr(shelf.server, "answer", lambda _: Answer(429, headers=dict(LIMITED.reply_headers)))
        for _ in range(2):
            with refused(Reason.SOURCE_RATE_LIMITED):
                shelf.pull()
    assert len(shelf.server.requests) == 1
    clock.skip(121)
    assert shelf.pull() == {"a": b"a"}


class TokenService(Fake):
    """Gives the answers in `failures` first, and then tokens, in the forms of both Microsoft and Google."""

    def __init__(self):
        super().__init__()
        self.failures, self.token = [], "granted"

    def answer(self, asked):
        lifetime = {"expires_in": 3600, "expires_on": int(time.time()) + 3600, "token_type": "Bearer"}
        return self.failures.pop(0) if self.failures else as_json({"access_token": self.token} | lifetime)


@pytest.fixture
def tokens(monkeypatch):
    """A token service for the operator's own identity. A request of the libraries beyond loopback fails."""
    send = requests.adapters.HTTPAdapter.send

    def only_to_loopback(adapter, request, **options):
        if not request.url.startswith("http://127.0.0.1:"):
            service.turned_away.append(request.url)
            raise requests.ConnectionError
        return send(adapter, request, **options)

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", only_to_loopback)
    with TokenService() as service:
        service.turned_away = []
        yield service
    azure_identity.own_principal.cache_clear()
    gcs._own_credentials.cache_clear()


@pytest.fixture
def azure(shelves, tokens, monkeypatch):
    """Reads a blob with the operator's managed identity, and returns the Authorization that was sent."""
    shelf = shelves("az")
    shelf.put({"a": b"a"})
    source, access, listing = shelf.listing()
    azure_identity.own_principal.cache_clear()
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "ManagedIdentityCredential")
    monkeypatch.setenv("IDENTITY_ENDPOINT", f"{tokens.endpoint}/token")
    monkeypatch.setenv("IDENTITY_HEADER", "header")
    # Azurite takes tokens only over TLS, so the proxy plays the account.
    shelf.proxy.hook = lambda asked: Fault(200, b"a") if "authorization" in asked.headers else Fault(404)

    def read(**login):
        store = open_store(source, replace(access, login=tuple(login.items())), for_download=True)
        try:
            store.client.retry(lambda: store.open(listing.files[0], {})).close()
        except HttpError as refusal:
            raise store.explain(refusal, "a") from None
        return shelf.proxy.requests[-1].headers["authorization"]

    return read


def test_azure_retries_a_failed_request_for_a_token(azure, tokens):
    tokens.failures = [Answer(503), Answer(500)]
    assert (azure(), azure(), len(tokens.requests)) == ("Bearer granted", "Bearer granted", 3)


def test_azures_listing_sends_the_token_that_a_retry_got(azure, tokens, monkeypatch):
    """Microsoft's library sends a token only to an https address, so the request is caught before it is sent."""
    sent, tokens.failures = [], [Answer(503)]
    store = open_store(Source(uri="az://account/c/m/"), Access("https://127.0.0.1"), for_download=True)

    def catch(method, url, headers, body):
        sent.append(headers["Authorization"])
        raise HttpError(403)

    monkeypatch.setattr(store.client, "request", catch)
    with refused(Reason.ACCESS_DENIED):
        list(store.walk(Limits()))
    assert sent == ["Bearer granted"]


def test_azure_looks_for_an_identity_again_after_an_anonymous_read_was_refused(azure, tokens):
    tokens.failures = [as_json({"error": "invalid_request", "error_description": "Identity not found"}, 400)]
    with refused(Reason.SOURCE_NOT_FOUND, "asked anonymously"):
        azure()
    assert azure() == "Bearer granted"


def test_azure_honours_its_token_services_limit(azure, tokens, clock):
    tokens.failures = [Answer(429, headers=dict(LIMITED.reply_headers))]
    for _ in range(2):
        with refused(Reason.SOURCE_RATE_LIMITED):
            azure()
    assert len(tokens.requests) == 1
    clock.skip(121)
    assert azure() == "Bearer granted"


def test_an_unreachable_login_service_is_no_refusal_of_a_service_principal(azure, tokens, monkeypatch):
    monkeypatch.setenv("AZURE_AUTHORITY_HOST", "login.test")
    with refused(Reason.SOURCE_UNREACHABLE, "token service"):
        azure(tenant="tenant", client="client", secret="secret")
    assert len(tokens.turned_away) > 1


def test_google_looks_for_an_identity_again_and_retries_its_token(shelves, tokens, monkeypatch, tmp_path):
    shelf = shelves("gs")
    shelf.put({"a": b"a"})
    source, tokens.token = Source(uri=shelf.uri), shelf.server.token
    gcs._own_credentials.cache_clear()

    def listed():
        return list_source(source, Access(shelf.endpoint), Limits(), Cancellation()).size

    with refused(Reason.ACCESS_DENIED, "asked anonymously"):
        listed()
    account = json.loads(shelf.server.account()) | {
        "token_uri": f"{tokens.endpoint}/token",
        "project_id": "p",
    }
    (tmp_path / "key.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    tokens.failures = [Answer(503)] * 100
    with refused(Reason.SOURCE_UNREACHABLE, "token service answered 503"):
        listed()
    tokens.failures = []
    assert listed() == 1


def test_azures_folder_markers_are_folders_in_any_case(shelves):
    shelf = shelves("az")
    for name, metadata in {"m": "Hdi_isfolder", "m/1": "Hdi_isfolder", "m/2": "hdi_isfolder"}.items():
        shelf.server.upload_blob(name, b"", metadata={metadata: "true"})
    shelf.put({"1/a": b"a", "2/b": b"b"})
    assert shelf.pull() == {"1/a": b"a", "2/b": b"b"}
