"""Wrappers that report the calls of standard functions which raise no audit event."""

import importlib
import os
from collections.abc import Callable
from functools import wraps
from sys import _getframe
from types import FrameType, ModuleType
from typing import Any


class ObservedFunction:
    """Wraps a function to report each call. It is a class so that it never binds as a method."""

    def __init__(self, function: Callable[..., Any], observer: Callable[..., None]) -> None:
        self.__wrapped__, self.__name__, self._observer = function, function.__name__, observer

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        self._observer(_getframe().f_back, *args)
        return self.__wrapped__(*args, **keywords)

    def __reduce__(self) -> str:
        return self.__name__

    @classmethod
    def replace(cls, module: ModuleType, name: str, observer: Callable[..., None]) -> None:
        original = getattr(module, name)
        observed = cls(original, observer)
        observed.__module__ = module.__name__
        setattr(module, name, observed)
        for able in (
            os.supports_fd,
            os.supports_dir_fd,
            os.supports_follow_symlinks,
            os.supports_effective_ids,
        ):
            if original in able:
                able.add(observed)


def observe_import_module(observer: Callable[[FrameType, ModuleType], None]) -> None:
    """`observer` gets the caller of `importlib.import_module`, and the module that it receives."""
    original = importlib.import_module

    @wraps(original)
    def import_module(name: str, package: str | None = None) -> ModuleType:
        module = original(name, package)
        observer(_getframe(1), module)
        return module

    importlib.import_module = import_module
