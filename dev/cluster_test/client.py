"""Runs in a pod: asks each scaler named in its arguments without pause, and prints a tally twice a second.

Each request has a connection of its own and is never retried, so every pod in the Service gets its share.
"""

import json
import sys
import time
from collections import Counter
from urllib.error import HTTPError
from urllib.request import urlopen

BODY = json.dumps(
    {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 1, 1]}]}
).encode()


def ask(url: str) -> str:
    model = url.split("/")[-2]
    try:
        with urlopen(url, BODY, timeout=20) as response:
            return f"{model}={json.load(response)['outputs'][0]['data'][0]:g}"
    except HTTPError as error:
        return f"{model} failed: {error.read().decode()}"
    except Exception as error:
        return f"{model} failed: {error}"


if __name__ == "__main__":
    while True:
        tally, until = Counter[str](), time.monotonic() + 0.5
        while time.monotonic() < until:
            tally.update(map(ask, sys.argv[1:]))
            time.sleep(0.02)
        print(json.dumps(tally), flush=True)
