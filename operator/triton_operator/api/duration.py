"""Go-style durations, as Kubernetes writes them."""

import re

_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}
_TERM = r"([0-9]+(?:\.[0-9]+)?)(ms|s|m|h)"
PATTERN = rf"^({_TERM})+$"


def seconds(duration: str) -> float:
    if not re.fullmatch(PATTERN, duration):
        raise ValueError(f"{duration!r} is not a duration; write one such as 30s, 5m or 1h30m")
    return sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_TERM, duration))
