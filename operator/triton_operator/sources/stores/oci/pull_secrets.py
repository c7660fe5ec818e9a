"""Picks the logins for a repository from a pull Secret, by the kubelet's rules."""

import base64
import json
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from triton_operator.sources.stores import logins

DOCKER_HUB = ("docker.io", "index.docker.io", "registry-1.docker.io")

_ADDRESS = re.compile(r"(?:https?://)?(?P<host>[^/]*)(?:/v[12](?=/|$))?(?P<path>.*)", re.DOTALL)


def read(host: str, repository: str, data: Mapping[str, str]) -> logins.Login:
    """Returns the Authorization headers to try on a repository, in order, with their positions as keys."""
    try:
        if ".dockerconfigjson" in data:
            entries = _matching(json.loads(data[".dockerconfigjson"])["auths"], host, repository)
        elif ".dockercfg" in data:
            entries = _matching(json.loads(data[".dockercfg"]), host, repository)
        else:
            entries = [{name: data[name] for name in ("username", "password") if name in data}]
        headers = dict.fromkeys(filter(None, map(_header, entries)))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise logins.unusable(
            "The pull Secret is not a Docker config, or an auth in it is not the base64 of USER:PASSWORD. "
            "Make the Secret with kubectl create secret docker-registry."
        ) from None
    return {str(position): header for position, header in enumerate(headers)}


def _matching(auths: Mapping[str, Any], host: str, repository: str) -> list[Any]:
    """Returns the entries that match a repository. In reverse order of their addresses, the most specific is first."""
    host, entries = host.lower(), []
    for address, entry in auths.items():
        parts = _ADDRESS.fullmatch(address)
        assert parts
        if f"/{repository}".startswith(parts["path"]):
            entries.append((parts["host"].lower(), parts["path"].removeprefix("/"), entry))
    entries.sort(key=lambda each: "/".join(filter(None, each[:2])), reverse=True)
    named = "docker.io" if host == "index.docker.io" else host
    found = [entry for glob, _, entry in entries if _is_host(named, glob)]
    if not found and host in DOCKER_HUB:
        return [entry for name, _, entry in entries if name in DOCKER_HUB]
    return found


def _is_host(host: str, glob: str) -> bool:
    """Says whether a glob names a host. The ports must be equal, and a * stays within one label of the name."""
    (name, _, port), (pattern, _, wanted_port) = host.partition(":"), glob.partition(":")
    labels, patterns = name.split("."), pattern.split(".")
    return host == glob or (  # an IPv6 address can only be equal
        port == wanted_port
        and len(labels) == len(patterns)
        and not re.search(r"[?\[]", pattern)  # wildcards to fnmatch, but not to the kubelet
        and all(map(fnmatchcase, labels, patterns))
    )


def _header(entry: Mapping[str, Any]) -> str | None:
    """Returns an entry's Authorization header. A password may have several lines, as Google's _json_key has."""
    fields = {name.lower(): value for name, value in entry.items()}
    if auth := fields.get("auth"):
        # The base64 command wraps long lines, and some tools leave the padding out.
        encoded = "".join(auth.split()).rstrip("=")
        pair = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True).decode()
        fields["username"], fields["password"] = pair.split(":", 1)
    login = {name: logins.clean(fields.get(name) or "") for name in ("username", "password")}
    return logins.basic(login) if any(login.values()) else None
