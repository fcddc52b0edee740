"""Hearing of what vLLM does without telling a connector, by wrapping the methods that do it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from kvferry.vllm.versions import VERSIONS, installed


class Watch:
    """Listeners see a method's arguments or its result, and change neither."""

    def __init__(self) -> None:
        self._listeners: dict[object, Callable[..., Any]] = {}

    def around(self, owner: Any, name: str, listener: Callable[..., Any]) -> None:
        """``listener`` gets the method and its arguments, and calls it.

        The arguments begin with the instance if ``owner`` is a class.
        """
        method, listeners, key = getattr(owner, name), self._listeners, object()
        listeners[key] = listener

        @functools.wraps(method)
        def watched(*arguments: Any, **keywords: Any) -> Any:
            if key in listeners:
                return listeners[key](method, *arguments, **keywords)
            return method(*arguments, **keywords)

        setattr(owner, name, watched)

    def before(self, owner: Any, name: str, listener: Callable[..., object]) -> None:
        """``listener`` gets the method's arguments."""

        def tell_first(method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            listener(*arguments, **keywords)
            return method(*arguments, **keywords)

        self.around(owner, name, tell_first)

    def after(self, owner: Any, name: str, listener: Callable[..., object]) -> None:
        """``listener`` gets the method's result, and then its positional arguments."""

        def tell_last(method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            result = method(*arguments, **keywords)
            listener(result, *arguments)
            return result

        self.around(owner, name, tell_last)

    def close(self) -> None:
        """The wrappers stay, since others may have wrapped them in turn, but tell no one."""
        self._listeners.clear()


def definers(module: str, base: str, method: str) -> list[type]:
    """Each class that defines ``method``, among ``base`` and its subclasses.

    Nothing is imported, since a class that this process has not loaded cannot be at work in it.
    `versions` has made sure of the modules that must be there.
    """
    if module not in sys.modules:
        return []
    root = getattr(sys.modules[module], base, None)
    found, waiting = [], [root] if root else []
    while waiting:
        one = waiting.pop()
        waiting += one.__subclasses__()
        found += [one] if method in vars(one) else []
    if not found:
        raise VERSIONS.lacks(installed(), [f"{base}.{method}"])
    return found
