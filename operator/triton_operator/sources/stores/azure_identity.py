"""Gets Azure's tokens, for a Secret's service principal or for the operator's own identity."""

from functools import cache, lru_cache
from typing import Any

from azure.core.credentials import AccessToken, TokenCredential
from azure.core.exceptions import ClientAuthenticationError
from azure.core.pipeline.transport import RequestsTransport

from triton_operator.sources.http.tokens import NoMetadataService, TokenSession, asking_for_token
from triton_operator.sources.stores import logins

_SCOPE = "https://storage.azure.com/.default"


class Principal:
    """A credential for Azure's storage, which caches its token. A failure that may pass raises Interrupted."""

    def __init__(self, credential: TokenCredential) -> None:
        self._credential = credential

    def get_token(self, *_: str, **options: Any) -> AccessToken:
        with asking_for_token():
            return self._credential.get_token(_SCOPE, **options)


@lru_cache(maxsize=64)
def service_principal(tenant: str, client: str, secret: str) -> Principal:
    from azure.identity import ClientSecretCredential

    try:
        return Principal(ClientSecretCredential(tenant, client, secret, **_options()))
    except ValueError:
        raise logins.unusable("The service principal's tenant ID is not valid.") from None


@cache
def own_principal() -> Principal | None:
    """Returns the operator's own identity, if it has one. Looking takes seconds, so None is cached until a denial."""
    from azure.identity import DefaultAzureCredential

    own = Principal(DefaultAzureCredential(**_options()))
    try:
        own.get_token()
    except (ClientAuthenticationError, NoMetadataService):
        return None
    return own


def _options() -> dict[str, Any]:
    """Turns off the library's retries, which would sleep through a Retry-After of any length."""
    return {"transport": RequestsTransport(session=TokenSession(), session_owner=False), "retry_total": 0}
