"""All the guesses at what servers should import for a job. A wrong guess costs only time.

They come from the job's source, from what pytest imported during the survey, and from earlier runs.
"""

import os
import sys
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from testrunner.execution.attempt import launch_modes
from testrunner.execution.servers import library_imports
from testrunner.execution.servers.tree import HEAVY, Demand, Needs, PendingJob
from testrunner.files import read_cache, write_cache
from testrunner.model import Framework, Job, Value
from testrunner.project.import_resolver import INIT, PytestImports, absolute, folders_above
from testrunner.project.source import Source
from testrunner.protocol.imports import lineage, package_of
from testrunner.protocol.journal import Survey
from testrunner.protocol.requests import JOB_VARIABLES, SLOT_VARIABLES, Preload

_VERSION = 1
_MOST_MODULES = 20_000
# torch imports its compiler late, as when an optimizer is first used. That takes as long as torch itself.
_DYNAMO = ("torch.fx.experimental.symbolic_shapes", "torch._dynamo")  # many more modules need the first part


class _Learned(Value, frozen=True):
    version: int
    modules: dict[str, dict[str, int]] = {}  # test module -> library -> how many modules it brings in
    unwanted: dict[str, dict[str, str]] = {}  # test module -> step's label -> why it must not be preloaded


class PreloadHints:
    def __init__(self, root: Path, sources: Mapping[str, Source], cache: Path) -> None:
        """Call `save` when done."""
        self.sources = sources
        self._root = root
        self._imports = PytestImports(root, sources)
        self._needs: dict[tuple[str, Framework], Needs] = {}
        self._path = cache / "lazy-imports.json"
        stored = read_cache(self._path, _Learned)
        self._learned = stored if stored and stored.version == _VERSION else _Learned(_VERSION)
        self.is_saved = True
        self._changed = False
        self._lock = threading.Lock()

    def guess(self, modules: Sequence[str], timeout: float) -> Demand:
        """Ask for the libraries that most of these modules import, before the plan is known."""
        likely = [self._of_module(module, "pytest") for module in modules]
        counts = Counter(package for needs in likely for package in set(map(package_of, needs.libraries)))
        demand = Demand(timeout=timeout, is_guess=True)
        for number, needs in enumerate(likely):
            common = tuple(step for step in needs.libraries if 2 * counts[package_of(step)] > len(likely))
            demand.jobs[f"guess {number}"] = PendingJob(
                Needs(needs.folder, needs.conftests, libraries=common), 1, {}
            )
        return demand

    def demand(self, jobs: Sequence[Job], survey: Survey, fair_share: float, *, in_slots: bool) -> Demand:
        """Return what jobs with one recipe want preloaded. `fair_share` is the seconds of work per core."""
        demand, by_pytest = Demand(timeout=max(job.settings.timeout for job in jobs)), {}
        if jobs[0].settings.framework == "pytest":
            demand.assume = survey.assume
            by_pytest = {name: size for name, size in survey.imports.items() if size < HEAVY}
        # A slot imports these as its session starts. Django, for one, cannot be imported in full before that.
        by_slots = {package_of(name) for name, size in survey.imports.items() if size >= HEAVY and in_slots}
        by_slots -= sys.stdlib_module_names
        for job in jobs:
            needs = self.needs(job)
            if by_slots:
                needs = replace(
                    needs, libraries=tuple(s for s in needs.libraries if package_of(s) not in by_slots)
                )
            files = [self.sources[path] for path in self._files(job)]
            ranked = job.settings.distributed or any(source.ranked for source in files)
            if ranked:
                imports = library_imports.follow(
                    needs.libraries, library_imports.installed_file, self.sources
                )
                needs = replace(needs, libraries=tuple(dict.fromkeys([*imports.libraries, *needs.libraries])))
                demand.doubtful |= imports.doubtful
            # Expect a second process to list the cases for a selector, or to help with a long module.
            again = job.select or job.deselect or (job.splittable and job.estimate > fair_share)
            late = {**by_pytest, **self.learned(job.module)}
            late = {
                name: size for name, size in late.items() if size >= HEAVY or package_of(name) not in by_slots
            }
            if any(source.uses_dynamo for source in files) and not self._imports.holds("", "torch"):
                late |= dict.fromkeys(_DYNAMO, HEAVY)
            demand.jobs[job.id] = PendingJob(needs, 2 if ranked or again else 1, late)
            if ranked or job.settings.gpus:
                demand.varying = (*JOB_VARIABLES, *SLOT_VARIABLES)
        return demand

    def all_libraries(self, jobs: Sequence[Job], survey: Survey) -> list[str]:
        """All that the jobs are known to import. The order is their own, as a cycle must begin where theirs does."""
        conftests = dict.fromkeys(path for job in jobs for path in self._files(job)[len(job.modules) :])
        named = (step for job in jobs for step in self.needs(job).libraries)
        late = (name for job in jobs for name in self.learned(job.module))
        return list(dict.fromkeys([*self._imports.libraries(conftests), *survey.imports, *named, *late]))

    def of_children(self, jobs: Sequence[Job]) -> tuple[Job, tuple[str, ...]] | None:
        """The first job that is likely to spawn children, and the libraries that they would import."""
        for job in jobs:
            starts_its_ranks = job.settings.distributed and not launch_modes.launched_ranks(job.settings)
            if starts_its_ranks or self.sources[job.module].spawns:
                return job, self._imports.libraries([job.module])
        return None

    def databases(self, jobs: Sequence[Job]) -> set[str]:
        return {alias for job in jobs for path in self._files(job) for alias in self.sources[path].databases}

    def needs(self, job: Job) -> Needs:
        each = [self._of_module(module, job.settings.framework) for module in job.modules]
        if len(each) == 1:
            return each[0]
        # pytest decides which module of a batch comes first, so a batch has no prefix.
        libraries = tuple(dict.fromkeys(step for needs in each for step in needs.libraries))
        shared = tuple(folder for folder in each[0].conftests if all(folder in n.conftests for n in each))
        folder = os.path.join(os.path.commonpath([needs.folder for needs in each]), "")
        return Needs(folder, shared, libraries=libraries)

    def _files(self, job: Job) -> list[str]:
        is_pytest = job.settings.framework == "pytest"
        return [*job.modules, *(self._imports.conftests(job.module) if is_pytest else ())]

    def _of_module(self, module: str, framework: Framework) -> Needs:
        if (module, framework) not in self._needs:
            conftests = self._imports.conftests(module) if framework == "pytest" else []
            needs = Needs(
                folder=os.path.join(self._absolute(os.path.dirname(module)), ""),
                conftests=tuple(self._absolute(os.path.dirname(path)) for path in conftests),
                libraries=self._imports.libraries([*conftests, module]),
            )
            is_python = module.endswith(".py")
            self._needs[module, framework] = (
                self._with_prefix(needs, module, framework) if is_python else needs
            )
        return self._needs[module, framework]

    def _with_prefix(self, needs: Needs, module: str, framework: Framework) -> Needs:
        """Add the imports that the job makes first: the module's parent packages, then its leading ones."""
        home = self._imports.home(module) if framework == "pytest" else folders_above(module)[-1]
        parts = module.removeprefix(home).removesuffix(".py").split("/")
        *packages, name = accumulate(parts, "{}.{}".format)
        empty = [p for p in packages if self.sources[f"{home}{p.replace('.', '/')}/{INIT}"].is_empty]
        steps = [package for package in packages if package not in empty]
        for step in self.sources[module].first_imports if parts[-1] != "__init__" else ():
            imported, _, attribute = absolute(step, parts[:-1]).partition(":")
            if not imported or name in (imported, f"{imported}.{attribute}"):
                break
            steps += [each for each in lineage(imported) if each not in empty]
            steps += [f"{imported}:{attribute}"] if attribute else []
        prefix = (
            Preload(
                "project", step, self._absolute(home) if self._imports.holds(home, package_of(step)) else ""
            )
            for step in dict.fromkeys(steps)
        )
        return replace(needs, prefix=tuple(prefix), own_modules=(*empty, name))

    def _absolute(self, folder: str) -> str:
        return os.path.normpath(os.path.join(self._root, folder))

    def learned(self, module: str) -> Mapping[str, int]:
        return self._learned.modules.get(module, {})

    def learn(self, module: str, imports: Mapping[str, int]) -> None:
        """Remember the libraries that a module had to import for itself."""
        with self._lock:
            if imports.keys() - self.learned(module).keys():
                self._learned.modules[module] = {**self._learned.modules.pop(module, {}), **imports}
                self._changed = True

    def unwanted_by(self, job: Job) -> Mapping[str, str]:
        return self._learned.unwanted.get(job.module, {})

    def learn_unwanted(self, job: Job, step: str, reason: str) -> None:
        with self._lock:
            self._learned.unwanted[job.module] = {**self.unwanted_by(job), step: reason}
            self._changed = True

    def save(self) -> None:
        if self._changed and self.is_saved:
            newest = dict(list(self._learned.modules.items())[-_MOST_MODULES:])
            write_cache(self._path, _Learned(_VERSION, newest, self._learned.unwanted))
