"""The readiness probe of a Triton pod: it takes no traffic while it lacks a model that the pods in the Service serve.

It asks those pods itself. So a model that none of them serves holds no pod back, and nor does an operator that is
down, whose list of them only grows stale. It runs in Triton's image, and so needs only the standard library.

Usage: ready.py LIST PORT [HEADER], with POD_NAME, POD_IP and, as the header's value, REPOSITORY_KEY.
"""

from __future__ import annotations

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any

_SECONDS = 3


def call(address: str, method: str, path: str, headers: dict[str, str]) -> Any:
    with closing(HTTPConnection(address, timeout=_SECONDS)) as connection:
        connection.request(method, f"/v2/{path}", headers=headers)
        response = connection.getresponse()
        body = response.read()
    if response.status != 200:
        raise HTTPException(f"{path} answered {response.status} {body.decode(errors='replace')}")
    return json.loads(body or "null")


def served(index: list[dict[str, Any]]) -> dict[str, int]:
    """Gives each model's highest version that is ready. A name that starts with a dot is a trial's."""
    ready = (row for row in index if row.get("state") == "READY" and not row["name"].startswith("."))
    return dict(sorted((row["name"], int(row["version"])) for row in ready))


def lacking(
    index: list[dict[str, Any]], peers: dict[str, str], name: str, headers: dict[str, str]
) -> set[str]:
    """Lists the models for which this pod must stay out of the Service."""

    def served_by(url: str) -> dict[str, int]:
        try:
            return served(call(url.partition("://")[2], "POST", "repository/index", headers))
        except (OSError, HTTPException, ValueError):
            return {}

    mine = served(index)
    failed = {row["name"] for row in index if row.get("reason", "unloaded") != "unloaded"} - mine.keys()
    if name in peers and not failed:
        return set()
    with ThreadPoolExecutor(32) as pool:
        others = list(pool.map(served_by, [url for peer, url in peers.items() if peer != name]))
    if name not in peers:
        return {
            model for theirs in others for model, version in theirs.items() if mine.get(model, 0) < version
        }
    # Pods that started together were let in together. One gives way only to a pod that has all that it has, so
    # that one always stays, and only for a failure, since a rollout reaches one pod after another.
    return {model for theirs in others if mine.keys() <= theirs.keys() for model in failed & theirs.keys()}


def main(peers_file: str, port: str, header: str = "") -> str | None:
    """Says why the pod is not ready. The kubelet puts that in the pod's Events."""
    ip = os.environ["POD_IP"]
    address = f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"
    headers = {header: os.environ["REPOSITORY_KEY"].strip()} if header else {}
    try:
        with open(peers_file, encoding="utf-8") as file:
            peers = json.load(file)
    except (OSError, ValueError):
        peers = {}
    try:
        call(address, "GET", "health/ready", {})
        index = call(address, "POST", "repository/index", headers)
    except (OSError, HTTPException) as error:
        return f"Triton does not answer: {error}"
    missing = lacking(index, peers, os.environ["POD_NAME"], headers)
    return f"Other pods serve what this one does not: {', '.join(sorted(missing))}" if missing else None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
