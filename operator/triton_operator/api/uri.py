"""The forms of a source's URI."""

import re

_REST = r"(/[\s\S]*)?"
_NAME = r"[A-Za-z0-9._-]+"
_FORMS = {
    "s3://BUCKET/KEY": rf"s3://{_NAME}{_REST}",
    "hf://ORG/NAME[@REVISION][/PATH]": rf"hf://{_NAME}/{_NAME}([@:][^/]+)?{_REST}",
    "https://HOST/PATH": r"https?://[^/?#@\s]+([/?#][^\r\n]*)?",
    "oci://REGISTRY/NAME:TAG": rf"oci://{_NAME}(:[0-9]+)?/[a-z0-9._/-]+(:{_NAME})?(@sha256:[0-9a-f]{{64}})?",
    "gs://BUCKET/KEY": rf"gs://{_NAME}{_REST}",
    "az://ACCOUNT/CONTAINER/KEY": rf"a[zs]://[a-z0-9]+/[a-z0-9$-]+{_REST}",
}
PATTERN = f"^({'|'.join(_FORMS.values())})$"
FORMS = ", ".join(_FORMS)
MAX_LENGTH = 8192
"""Leaves room for a signed query."""


def shown(uri: str) -> str:
    """Gives a URI as a status or a log may have it: without a query, which may be signed, or a password."""
    if uri.startswith(("az://", "as://")):
        return re.sub(r"(?s)\?.*sig=.*", "", uri)
    return re.sub(r"(?s)[?#].*|(?<=://)[^/?#]*@", "", uri) if uri.lower().startswith("http") else uri
