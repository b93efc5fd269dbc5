"""What a kept server depends on, and the check that it is still what a new interpreter would become."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from testrunner.project import stamps
from testrunner.protocol import origins
from testrunner.protocol.file_search import file_holds
from testrunner.protocol.machine_variables import SET_BY_THE_SHELL
from testrunner.protocol.requests import WHOLE_ENVIRONMENT, Inputs

_QUICK = 2**28  # bytes
_FINDABLE = (".py", ".so", ".dist-info", ".egg-info")


@dataclass(frozen=True)
class Facts:
    """These are in memory only, since they hold the values of variables."""

    environment: dict[str, str]
    assumed: dict[str, str]  # the variables that were set while it imported
    labels: frozenset[str] = frozenset()
    tried: frozenset[str] = frozenset()  # the imports that it has made or refused
    args: tuple[str, ...] = ()  # those with which pytest has begun to start, if it has
    stamps: dict[str, int] = field(default_factory=dict)
    present: dict[str, bool] = field(
        default_factory=dict
    )  # the folders and modules that it has only looked for
    modules: dict[str, frozenset[str]] = field(
        default_factory=dict
    )  # each folder on its `sys.path` -> what could be imported from it
    variables: frozenset[str] = frozenset()  # this and the next are as in `Inputs`
    binaries: tuple[str, ...] = ()
    unread: frozenset[str] = frozenset()  # variables whose names are known to be in none of the binaries

    def changes(self, environment: Mapping[str, str]) -> dict[str, str | None]:
        return {name: environment.get(name) for name, _ in self.environment.items() ^ environment.items()}

    def holds(self, environment: Mapping[str, str], *, is_patient: bool = False) -> bool:
        """Unless it `is_patient`, the answer is no where searching the binaries would take long."""
        names = self.changes(environment).keys()
        others = names - SET_BY_THE_SHELL
        return (
            self.variables.isdisjoint(names)
            and not (WHOLE_ENVIRONMENT in self.variables and any(not n.startswith("PYTEST_") for n in others))
            and all(os.path.exists(path) == then for path, then in self.present.items())
            and all(_findable(folder) == then for folder, then in self.modules.items())
            and stamps.hold(self.stamps)
            and (
                is_patient
                or sum(os.path.getsize(p) for _ in others - self.unread for p in self.binaries) < _QUICK
            )
            and not any(file_holds(path, name) for name in others - self.unread for path in self.binaries)
        )

    def with_inputs(self, inputs: Inputs, environment: dict[str, str], since: float) -> "Facts | None":
        """For a fork that has imported more. None if a file has been written since then, while it was read."""
        data = {path for path in inputs.looked_for if os.path.isfile(path) and not path.endswith(".py")}
        if (new := stamps.take(data.union(inputs.files) - self.stamps.keys(), since=since)) is None:
            return None
        return replace(
            self,
            environment=environment,
            stamps=self.stamps | new,
            present={path: os.path.exists(path) for path in inputs.looked_for if path not in data},
            modules={folder: _findable(folder) for folder in inputs.path} | self.modules,
            variables=self.variables.union(inputs.variables),
            binaries=tuple(inputs.binaries),
            unread=self.unread if len(inputs.binaries) == len(self.binaries) else frozenset(),
        )


def _findable(folder: str) -> frozenset[str]:
    try:
        names = frozenset(os.listdir(folder))
    except OSError:
        return frozenset()
    if origins.is_library(f"{folder}{os.sep}"):
        return names - {"__pycache__"}
    return frozenset(n for n in names if n.endswith(_FINDABLE) or os.path.exists(f"{folder}/{n}/__init__.py"))
