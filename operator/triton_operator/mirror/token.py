"""The token that the feed asks of a mirror."""

import re
from pathlib import Path


def read_token(path: Path) -> str:
    """Reads the token, or raises a ValueError that leaves it out. It is read at each use, so it can be replaced."""
    try:
        token = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise ValueError(f"The token file {path} cannot be read: {error.strerror}.") from None
    if not re.fullmatch("[!-~]+", token):
        raise ValueError(
            f"The token file {path} must hold one word in ASCII, as from `openssl rand -hex 24`."
        )
    return token
