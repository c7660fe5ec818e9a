"""The problems of one path."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from triton_operator.errors import ModelError


class Verdict(NamedTuple):
    subject: Path
    problems: list[str]


def verdict_on(subject: Path, find: Callable[[Path], Iterator[str]]) -> Verdict:
    found: list[str] = []
    try:
        found.extend(find(subject))
    except ModelError as error:
        found.append(error.message if error.message.startswith(str(subject)) else f"{subject}: {error}")
    except OSError as error:
        found.append(f"{error.filename or subject}: {error.strerror}")
    return Verdict(subject, found)
