"""A registry of the functions that add the steps of scikit-learn's classes to a program."""

from collections.abc import Callable
from typing import Any, TypeVar

from triton_operator.conversion.export.tables.program import Features, Program

T = TypeVar("T")
Reader = Callable[[Program, Any, Features], T]
"""Takes a fitted object and the features that it reads, and returns what the added steps compute."""


class Readers(dict[type, Reader[T]]):
    """The reader of each class."""

    def register(self, *kinds: type) -> Callable[[Reader[T]], Reader[T]]:
        """Returns a decorator that makes a function the reader of these classes."""

        def add(reader: Reader[T]) -> Reader[T]:
            self.update(dict.fromkeys(kinds, reader))
            return reader

        return add
