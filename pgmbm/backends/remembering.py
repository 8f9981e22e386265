"""Reusing what was made for the last arguments, which from step to step are mostly the same."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Result = TypeVar("Result")


class LastResult(Generic[Result]):
    """The function is given with each call: a method kept here would form a cycle with its owner,
    whose arrays would then wait for the garbage collector.
    """

    last: Result

    def __init__(self) -> None:
        self._key: list[Any] | None = None

    def of(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Numbers are compared by value, and all else by identity."""
        key = [given if isinstance(given, (int, float)) else id(given) for given in arguments]
        if key != self._key:
            self.last = function(*arguments)
            self._key, self._kept_alive = key, arguments
        return self.last
