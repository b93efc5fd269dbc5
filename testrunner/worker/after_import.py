"""Doing something to a module as soon as the job has it, at no cost to a job that never imports it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


class _Finder:
    def __init__(self) -> None:
        self.actions: dict[str, Action] = {}

    def find_spec(self, name: str, path: Any, *_: object) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self.actions else None
        if spec and spec.origin and spec.origin.endswith(".py"):
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                self.actions.pop(name, id)(module)

            loader.exec_module = execute_and_act
            return spec
        return None


_finder = _Finder()


def after_import(name: str, find: Callable[[str], Any], action: Action) -> None:
    """`find` gives a module that has been imported or preloaded. The action is then taken at once."""
    if module := find(name):
        action(module)
        return
    _finder.actions[name] = action
    if _finder not in sys.meta_path:
        # Other finders keep their say, such as that of an editable install.
        sys.meta_path.insert(sys.meta_path.index(PathFinder) if PathFinder in sys.meta_path else 0, _finder)
