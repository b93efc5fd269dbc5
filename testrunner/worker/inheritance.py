"""What a forked job inherits from its server: resetting what must not be shared, and noticing what is stale."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import PathFinder

from testrunner.worker import origins

# Native libraries read these as they load, where Python cannot watch.
NATIVE_VARIABLES = (
    *(
        "OMP_",
        "GOMP_",
        "KMP_",
        "MKL_",
        "OPENBLAS_",
        "ONEDNN_",
        "DNNL_",
        "NPY_",
        "ATEN_",
        "TORCH_",
        "PYTORCH_",
    ),
    *("CUDA_", "HIP_", "TF_", "XLA_", "GLOG_", "LD_"),
)


@dataclass
class Inheritance:
    """What a server imported beyond what a fresh pytest has imported at the same point."""

    preloaded: set[str] = field(default_factory=set)  # top-level packages
    reads: dict[str, str | None] = field(default_factory=dict)
    assumed: dict[str, str] = field(default_factory=dict)


class StalenessCheck:
    """Notices when, up to the end of collection, a job changes what a preloaded module has already seen."""

    def __init__(self, inheritance: Inheritance) -> None:
        self._inheritance = inheritance
        self._path = set(sys.path)
        self._environment = {**os.environ, **inheritance.assumed}
        self._written: dict[str, str | None] = {}
        self._putenv: Callable[..., None] = os.putenv
        os.putenv = self._note_write  # type: ignore[assignment]

    def _note_write(self, name: str | bytes, value: str | bytes) -> None:
        self._putenv(name, value)
        variable, text = os.fsdecode(name), os.fsdecode(value)
        if text != self._environment.get(variable):
            self._written[variable] = text

    def conclude(self, unrewritten: Sequence[str], failed: bool) -> str:
        """Why this job must start from a colder process, or nothing."""
        os.putenv = self._putenv
        preloaded, reads = self._inheritance.preloaded, self._inheritance.reads
        for name in preloaded.intersection(unrewritten):
            return f"it asks pytest to rewrite the assertions of {name}, which is preloaded"
        heavy = not preloaded <= sys.stdlib_module_names
        for name in [*self._written, *self._environment.keys() - os.environ.keys()]:
            read = name in reads and reads[name] != self._written.get(name)
            if read or (heavy and name.startswith(NATIVE_VARIABLES)):
                return f"it changes {name} after preloaded modules have read it"
        for folder in set(sys.path) - self._path:
            with suppress(OSError):
                for name in preloaded.intersection(
                    entry.partition(".")[0] for entry in os.listdir(folder or ".")
                ):
                    spec = PathFinder.find_spec(name)
                    if spec and spec.origin and not _same_file(spec.origin, origins.file_of(name)):
                        return f"its sys.path leads to another {name} than the preloaded one"
        return "its import failed after preloading, which may be the cause" if failed and heavy else ""


def _same_file(one: str, other: str) -> bool:
    return other == "<unknown>" or os.path.realpath(one) == os.path.realpath(other)


def reseed() -> None:
    """Give generators that nobody seeded a state of their own, as each new interpreter has."""
    numpy_random = sys.modules.get("numpy.random")
    if hasattr(numpy_random, "get_bit_generator") and numpy_random is not None:
        generator = numpy_random.get_bit_generator()
        if getattr(generator, "seed_seq", None) is not None:  # numpy.random.seed drops it
            generator.state = type(generator)().state
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    if generator is not None and generator.initial_seed() >= 2**32:  # people choose small seeds
        generator.seed()


class LateImports:
    """A finder that finds nothing, and notes which libraries the server should have had ready."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._current = ""

    def find_spec(self, name: str, *_: object) -> None:
        importer = next(origins.importing(), None)
        if importer is None or not origins.is_library(importer.f_code.co_filename):
            self._current = name
        self._counts[self._current] = self._counts.get(self._current, 0) + 1

    def libraries(self) -> dict[str, int]:
        """Each library module that other code imported, with how many modules that brought in."""
        paths = {name: origins.file_of(name) for name in list(self._counts)}
        return {
            n: self._counts[n]
            for n, path in paths.items()
            if path != "<unknown>" and origins.is_library(path)
        }
