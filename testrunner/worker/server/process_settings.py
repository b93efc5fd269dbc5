"""The settings of a whole process that imports read or change, such as `sys.path` and the warning filters."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from testrunner.worker.server import seeds
from testrunner.worker.server.import_events import Differs, Replay


class Setting(NamedTuple):
    """A value of the whole process, which imports commonly change through a function."""

    name: str
    module: str
    get: Callable[[Any], Any]
    put: Callable[[Any, Any], object]
    is_read: bool = False  # imports commonly depend on it, too

    def value(self) -> Any:
        """Return the current value, or None while the setting's module is not imported."""
        try:
            return self.get(sys.modules[self.module])
        except (KeyError, AttributeError, OSError):
            return None

    def assign(self, value: Any) -> None:
        self.put(sys.modules[self.module], value)


def _listed_in(module: str, get: Callable[[Any], list[Any]]) -> Setting:
    return Setting(
        "", module, lambda m: list(get(m)), lambda m, items: get(m).__setitem__(slice(None), items)
    )


def _put_filters(module: Any, filters: list[Any]) -> None:
    module.resetwarnings()  # which also makes Python forget the warnings that it has shown once
    module.filters[:] = filters


FILTERS = Setting("", "warnings", lambda m: list(m.filters), _put_filters)
SEED = Setting("the seed", "random", lambda _: seeds.seeded_state(), lambda _, state: seeds.restore(state))
SETTINGS = (
    FILTERS,
    _listed_in("sys", lambda m: m.path),
    _listed_in("sys", lambda m: m.meta_path),
    _listed_in("sys", lambda m: m.path_hooks),
    _listed_in("logging", lambda m: m.root.handlers),
    SEED,
    Setting(
        "the recursion limit",
        "sys",
        lambda m: m.getrecursionlimit(),
        lambda m, n: m.setrecursionlimit(n),
        is_read=True,
    ),
    Setting(
        "the timeout",
        "socket",
        lambda m: m.getdefaulttimeout() or 0,
        lambda m, seconds: m.setdefaulttimeout(seconds or None),
    ),
    Setting(
        "torch's default dtype",
        "torch",
        lambda m: m.get_default_dtype() if "__all__" in vars(m) and "nn" in vars(m) else None,
        lambda m, dtype: m.set_default_dtype(dtype),
        is_read=True,
    ),
)


class ReadSetting(NamedTuple):
    setting: Setting
    value: Any

    def replay(self, now: Replay) -> None:
        if self.setting.value() not in (self.value, None):
            raise Differs(f"{self.setting.name} has changed")


class ChangedSetting(NamedTuple):
    setting: Setting
    old: Any
    new: Any

    def replay(self, now: Replay) -> None:
        if (present := self.setting.value()) is not None:
            if (
                type(present) is list
                and self.setting is not FILTERS
                and self._reorders()
                and present != self.old
            ):
                raise Differs("it reorders a list such as sys.path, which has changed")
            self.apply()
            now.undo.append(lambda: self.setting.assign(present))

    def apply(self) -> None:
        present = self.setting.value()
        is_merged = type(present) is list and present != self.old
        self.setting.assign(self._merged(present) if is_merged else self.new)

    def reversed(self) -> "ChangedSetting":
        return ChangedSetting(self.setting, self.new, self.old)

    def _reorders(self) -> bool:
        """Whether it moved an item, or took out one of two that are equal. `_merged` cannot repeat that."""
        rest = iter(self.new)
        return not all(item in rest for item in self.old if item in self.new)

    def _merged(self, present: list[Any]) -> list[Any]:
        """Apply the import's removals, insertions at the front and appends to the job's own list."""
        kept = [item for item in present if item in self.new or item not in self.old]
        rest = list(self.new)
        for item in reversed(self.old):  # from the end, so that a repeated item counts as put in front
            if item in rest:
                rest[len(rest) - 1 - rest[::-1].index(item)] = _OLD
        cut = rest.index(_OLD) if _OLD in rest else len(rest)
        return [*rest[:cut], *kept, *(item for item in rest[cut:] if item is not _OLD)]


_OLD = object()
