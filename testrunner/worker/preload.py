"""Importing, in a server, what its jobs will need, one watched step at a time."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any

from testrunner.worker import origins
from testrunner.worker.hazards import Watch
from testrunner.worker.inheritance import Inheritance
from testrunner.worker.protocol import Extension, Loaded, package_of

if TYPE_CHECKING:
    import pytest

# After this long the server answers, so that a hazard in a later step costs only the steps since.
CHECKPOINT_SECONDS = 0.7


def extend(
    request: Extension,
    config: "pytest.Config | None",
    inheritance: Inheritance,
    announce: Callable[[int], None],
) -> Loaded:
    """`announce` gets the number of each step before it runs, since a step may crash or hang."""
    start = time.monotonic()
    done = 0
    with _assuming(request.assume), Watch(request.varying, argv_varies=config is None) as watch:
        for step in request.steps:
            announce(done)
            before = set(sys.modules)
            failure = _import(step, config, request)
            new = [name for name in reversed(list(sys.modules)) if name not in before]
            if new or failure:
                unwanted = _unwanted(new, request)
                hazard = watch.hazard() or failure
                if hazard or unwanted:
                    watch.discard()
                    tainted = watch.culprits | unwanted or {package_of(step)}
                    instead = [name for name in new if _is_candidate(name, tainted, step)]
                    reason = f"{step.partition(':')[0]} {hazard}"
                    return Loaded(done, hazard=reason, instead=instead, expected=not hazard)
                inheritance.preloaded.update(map(package_of, new))
            done += 1
            if time.monotonic() - start > CHECKPOINT_SECONDS and done < len(request.steps):
                break
    inheritance.reads.update(watch.reads)
    inheritance.assumed = request.assume
    return Loaded(done, reads=watch.reads)


def _import(step: str, config: "pytest.Config | None", request: Extension) -> str:
    """Returns how the import went wrong. A module that is simply absent is for its job to report."""
    module, _, names = step.partition(":")
    count = len(sys.modules)
    filters: AbstractContextManager[Any] = nullcontext() if config is None else _pytest_filters(config)
    try:
        with filters as seen:
            __import__(module, fromlist=names.split(",") if names else ())
    except BaseException as error:
        absent = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
        return "" if absent and len(sys.modules) == count else f"raises {type(error).__name__}"
    return "gives a warning that a case may expect" if seen and request.lazy else ""


@contextmanager
def _pytest_filters(config: "pytest.Config") -> Iterator[list[warnings.WarningMessage]]:
    """The project's warning filters, so that under `-W error` an import fails here as it does in collection."""
    from _pytest.config import apply_warning_filters

    with warnings.catch_warnings(record=True) as seen:
        if config.pluginmanager.has_plugin("warnings"):
            if not sys.warnoptions:
                for category in (DeprecationWarning, PendingDeprecationWarning):
                    warnings.filterwarnings("always", category=category)
            apply_warning_filters(config.getini("filterwarnings"), config.getoption("pythonwarnings") or [])
        yield seen


@contextmanager
def _assuming(variables: dict[str, str]) -> Iterator[None]:
    earlier = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    yield
    for name, value in earlier.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _unwanted(new: list[str], request: Extension) -> set[str]:
    """The new modules that each job has to import for itself."""
    plugins = _plugin_packages() if request.before_pytest else set()
    own = [name for name in new if not origins.is_library(origins.file_of(name))]
    return {*(own if request.libraries_only else ()), *plugins.intersection(new)}


@cache
def _plugin_packages() -> set[str]:
    from importlib.metadata import entry_points

    files = (
        path for entry in entry_points(group="pytest11") if entry.dist for path in entry.dist.files or ()
    )
    return {path.parts[0].removesuffix(".py") for path in files} - {"testrunner"}


def _is_candidate(name: str, tainted: set[str], step: str) -> bool:
    """Whether a module that a hazardous step imported is worth trying alone."""
    parts = name.split(".")
    lineage = {".".join(parts[: depth + 1]) for depth in range(len(parts))}
    path = origins.file_of(name)
    importable = (
        path != "<unknown>" and not origins.is_standard(path) and all(p in sys.modules for p in lineage)
    )
    return importable and not lineage & tainted and name != step.partition(":")[0]
