"""Deciding from the import graph whether a change affects a job that has no valid trace."""

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from posixpath import basename

from testrunner.impact import changed_files
from testrunner.impact.by_imports import blind_spots
from testrunner.impact.file_kinds import Kind, builds_the_manual
from testrunner.impact.question import Question
from testrunner.impact.reasons import Ground
from testrunner.impact.traces.stored_form import Outside
from testrunner.model import Job
from testrunner.project import git, implicit_submodules
from testrunner.project.import_resolver import INIT, folders_above, stem
from testrunner.project.scanning import scan
from testrunner.protocol.imports import submodules

_PLUGIN = re.compile(r"""(?:(?<![\w-])-p|PYTEST_PLUGINS)[\s"',=]*([\w.,]+)""")
_DJANGO = re.compile(r"""(?:SETTINGS_MODULE|--ds)[\s"',=]*([\w.]+)""")
_ENTRY_POINTS = re.compile(r"(?:pytest11|entry-points\.[^\]\n]*|poetry\.plugins[^\]\n]*)\W*((?:.*=.*\n)+)")


class ImportRules:
    def __init__(self, question: Question, changed: Sequence[str], outside: Outside | None) -> None:
        self._question, self._pinned = question, outside
        self._changed = changed

    def reason(self, job: Job) -> str:
        """Why the changes may affect the job, or "" if they cannot."""
        own = self._question.paths_of(job)
        for path in own:
            if path in self._really_changed:
                return Ground.OWN.because(path)
        roots = self._roots(job)
        if chain := _shortest(self._chains, roots):
            return (Ground.IMPORTS if chain[0] in self._really_changed else Ground.READ).because(*chain)
        if lost := min(self._lost_submodules(job), default=""):
            return Ground.USES.because(f"{lost}, which no test module imports any more")
        chain = self._unimported or _shortest(self._unseen_chains, roots)
        return Ground.UNSURE.because(*chain) if chain else ""

    def unknown(self, path: str) -> str:
        """Why every job must run for a changed Python file that is in no trace, or "" if imports suffice."""
        question, graph = self._question, self._question.graph
        if stem(path) in sys.stdlib_module_names and not question.modules.packages_above(path):
            return f"{path} changed, and may hide a module of the standard library"
        if path not in self._really_changed or question.is_declared(path) or path in self._imported_by_tests:
            return ""
        if path in question.gone:
            existed = question.merge_base or git.ask(
                question.tree.top, "rev-list", "-1", "HEAD", "--", f":(literal){path}"
            )
            return "" if existed else f"{path} is listed, but is no file of this checkout or its history"
        if question.is_among_tests(path):
            return ""
        chains = graph.reaching({path: ()}, computed=False)
        for file in sorted(chains):
            user = file if file in question.configuration else question.configuration_naming(file)
            if user:
                return f"{path} changed, and {user} may use it"
        return ""

    @cached_property
    def _outside(self) -> Outside:
        return self._pinned or blind_spots.look_outside(self._question.tree)

    @cached_property
    def _unimported(self) -> tuple[str, ...]:
        """A changed script that no test imports may generate something that tests use."""
        question, changed = self._question, sorted(self._really_changed - self._imported_by_tests)
        unclaimed = (
            path
            for path in changed
            if not (question.is_declared(path) or question.is_test_file(path) or path in question.gone)
            and not (builds_the_manual(path, question.tree.prefix) or question.modules.packages_above(path))
        )
        return next(((f"{path} changed, and no test is known to import it",) for path in unclaimed), ())

    @cached_property
    def _unseen_chains(self) -> dict[str, tuple[str, ...]]:
        """As `_chains`, for the ways to a change that no import shows. Even a comment counts here."""
        question, graph = self._question, self._question.graph
        starts: dict[str, tuple[str, ...]] = {
            file: (why, file) for file, why in blind_spots.beyond_the_checkout(question, self._outside)
        }
        changed = [
            path for path in self._changed if not question.is_declared(path) or path in question.test_modules
        ]
        code = [p for p in changed if question.kind(p) is Kind.PYTHON and not question.is_test_file(p)]
        code = [path for path in code if not builds_the_manual(path, question.tree.prefix)]
        for file, why in blind_spots.within_the_checkout(question, self._outside) if changed else ():
            # Other tests and documents are for no library to load, but a test may go through them.
            facts = graph.facts[file]
            if code or ((facts.browses or facts.prefixes == "*") and question.is_among_tests(file)):
                starts.setdefault(file, (f"{(code or changed)[0]}, as {why}", file))
        for file in self._django_settings if code else ():
            starts.setdefault(file, (f"{code[0]}, as Django may load it", file))
        return graph.reaching(starts, computed=False)

    @cached_property
    def _django_settings(self) -> list[str]:
        """The files of the settings module, which Django loads without an import statement."""
        return self._named_in(_DJANGO.findall(self._settings))

    @cached_property
    def _imported_by_tests(self) -> set[str]:
        roots = {root for job in self._question.jobs for root in self._roots(job)}
        return self._question.graph.reached_from(roots, computed=False)

    @cached_property
    def _really_changed(self) -> set[str]:
        """The changed modules, except those that differ from the merge base only in comments or format."""
        from testrunner.impact.outlines.outline import outline, same_meaning

        tree, old = self._question.tree, self._old
        kept = old.keys() & tree.sources.keys()
        return self._modules - {p for p in kept if same_meaning(outline(old[p]), outline(tree.read(p)))}

    @cached_property
    def _modules(self) -> set[str]:
        return self._question.graph.modules.paths.intersection(self._changed)

    @cached_property
    def _old(self) -> dict[str, bytes]:
        """The source of each changed module at the merge base. Empty if there is no merge base."""
        tree, base = self._question.tree, self._question.merge_base
        return changed_files.contents_at(tree, base, sorted(self._modules)) if base else {}

    def _lost_submodules(self, job: Job) -> set[str]:
        """The submodules that the job uses without importing, and that a changed file may have imported.

        A deleted file may have been a test module whatever its name, since pytest's settings say which are.
        """
        question = self._question
        if not self._really_changed or not (named := implicit_submodules.named_by(job, question.sources)):
            return set()
        if question.merge_base:
            return named & self._formerly_imported - question.lent
        if not self._changes_tests:
            return set()
        # Without the old source, a test module may have imported every submodule of the project.
        return {name for name in named - question.lent if question.modules.exactly(name, "")}

    @cached_property
    def _changes_tests(self) -> bool:
        question = self._question
        known = {*question.gone, *question.test_modules}
        return any(path in known or question.is_among_tests(path) for path in self._really_changed)

    @cached_property
    def _formerly_imported(self) -> set[str]:
        texts = (self._old.get(path, b"") for path in self._really_changed)
        return {name for text in texts for step in scan(text).imports.split() for name in submodules(step)}

    @cached_property
    def _chains(self) -> dict[str, tuple[str, ...]]:
        question = self._question
        starts: dict[str, tuple[str, ...]] = {}
        for path in self._changed:
            kind = question.kind(path)
            named = question.graph.naming(path, loosely=kind is not Kind.PYTHON)
            for file in () if basename(path) == INIT else named:
                builds_docs = kind is Kind.DOCUMENTATION and builds_the_manual(file, question.tree.prefix)
                if not builds_docs or file in self._imported_by_tests:
                    starts.setdefault(file, (f"{path}, named in {file}",))
        starts |= {path: (path,) for path in self._really_changed}
        users: dict[str, list[str]] = {}  # a submodule's file -> tests that use it without importing it
        for job in question.jobs if starts else ():
            for name in implicit_submodules.named_by(job, question.sources):
                for file in question.modules.exactly(name, ""):
                    users.setdefault(file, []).extend(question.paths_of(job))
        return question.graph.reaching(starts, further=users)

    def _roots(self, job: Job) -> list[str]:
        """The files that a job loads without an import statement: its modules, conftests and plugins."""
        own, rules = self._question.paths_of(job), job.settings
        conftests = [f"{folder}conftest.py" for path in own for folder in folders_above(path)]
        packages = [init for path in own for init in self._question.modules.packages_above(path)]
        named = self._named_in(" ".join([*rules.setup, *rules.args, *rules.env.values()]).split())
        return [*own, *conftests, *packages, *named, *self._plugins, *self._django_settings]

    @cached_property
    def _plugins(self) -> list[str]:
        question = self._question
        found = [match for pattern in (_PLUGIN, _ENTRY_POINTS) for match in pattern.findall(self._settings)]
        values = [re.sub(r"[\w.-]+\s*=", " ", match) for match in found]
        conftests = filter(question.has_session_hooks, question.tree.sources)
        return [*self._named_in(re.findall(r"[\w.]+", " ".join(values))), *conftests]

    @cached_property
    def _settings(self) -> str:
        """All the text that may tell pytest to load a module."""
        question = self._question
        texts = [
            text.decode(errors="replace")
            for path, text in question.configuration.items()
            if path.count("/") <= question.tree.prefix.count("/")
        ]
        texts += [
            " ".join(question.arguments),
            *(
                f"{name}={value}"
                for name, value in os.environ.items()
                if name.startswith(("PYTEST_PLUGINS", "DJANGO_"))
            ),
        ]
        return "\n\n".join(texts)

    def _named_in(self, words: Iterable[str]) -> list[str]:
        names = (word.rpartition("=")[2].removesuffix(".py").replace("/", ".").strip(".") for word in words)
        return [path for name in names if name for path in self._question.modules.holding(name, "")]


def _shortest(chains: Mapping[str, tuple[str, ...]], roots: Iterable[str]) -> tuple[str, ...]:
    return min((chains[root] for root in roots if root in chains), key=len, default=())
