"""Following the edits made since a recording to the jobs that they can affect.

A changed function body selects the jobs that ran it. A changed top-level statement that only binds names is
followed to the code that uses those names. Any other top-level change selects every job that loads the file.
`jobs` and `chain` are as in name_search.py.
"""

from collections.abc import Iterator

from testrunner.impact.by_traces.edits import DECORATED, Edit, built_on, entries, makes_alike
from testrunner.impact.by_traces.import_order import ImportOrder, certain_imports
from testrunner.impact.by_traces.import_watchers import ImportWatchers
from testrunner.impact.by_traces.name_search import Chain, ChangedName, NameSearch, label
from testrunner.impact.by_traces.program import Program, Site, union
from testrunner.impact.outlines.parts import Part, Role, Sign
from testrunner.impact.question import Question
from testrunner.impact.reasons import Ground
from testrunner.impact.traces.stored_form import jobs_in
from testrunner.project.import_resolver import stem


class Reach:
    def __init__(self, question: Question, program: Program, search: NameSearch) -> None:
        self._question, self._program, self._search = question, program, search
        self._loading = ImportOrder(program, search.links)
        self._watchers = ImportWatchers(question, program)

    def follow(self) -> None:
        """Select the jobs that the edits affect."""
        program = self._program
        for path, edit in program.edits.items():
            for jobs, place in _changed_code(program, path, edit) if edit else ():
                self._search.select(jobs, Ground.RAN, (place,))
        for path, edit in program.edits.items():
            if edit is None:
                chain = (f"{path} is gone or does not compile",)
                self._search.select(program.loaders(path), Ground.LOADS, chain)
            else:
                self._follow_edit(path, edit, program.loaders(path))
        self._search.finish()

    def _follow_edit(self, path: str, edit: Edit, jobs: int) -> None:
        program = self._program
        removed = [program.old(path)[index] for index in sorted(edit.removed)]
        had, has = (
            any(part.role is Role.EXPORT for part in parts) for parts in (program.old(path), edit.new)
        )
        if had != has and path in program.recording.loaded:
            self._search.select(jobs, Ground.LOADS, (f"{path} __all__",))
        for part in edit.added:
            chain = (label(path, part),)
            if part.role is Role.IMPORT:
                self._add_import(path, part, jobs, chain)
            self._follow_part(path, part, jobs, chain)
        for part in entries(program.old(path), edit.new):
            for site in program.mentioning(part.name):
                if part.name in site.part.uses.attributes:  # as a key of the table that it may be in
                    self._search.follow_use(site, jobs, (label(path, part),))
        bound = self._search.links.names_in(path, public=False) if removed else set()
        exported = {part.name for part in edit.new if part.role is Role.EXPORT}
        for part in removed:
            chain = (f"{label(path, part)}, as it was",)
            if part.role is Role.IMPORT:
                self._remove_import(path, part, jobs, chain)
            self._follow_part(path, part, jobs, chain)
            for name in part.names if part.role is not Role.DOCSTRING else ():
                if not part.owner and name not in {"*", *(exported if part.role is Role.EXPORT else bound)}:
                    self._search.queue.append(ChangedName(path, name, True, jobs, chain))
                elif part.owner and not any(name in p.names and p.owner == part.owner for p in edit.new):
                    for site in program.users(name):
                        uses = site.part.uses
                        is_about_it = uses.spells(part.owner[-1]) or program.has_attribute(
                            uses, part.owner[-1]
                        )
                        if site.part.role is not Role.BODY and (is_about_it or name in uses.variables):
                            self._search.follow_use(site, jobs, chain, fails=True)

    def _follow_part(self, path: str, part: Part, jobs: int, chain: Chain) -> None:
        self._search.disturbed.add(path)
        if part.role is Role.DOCSTRING:
            self._follow_docstring(path, part, jobs, chain)
            return
        if (part.module, part.symbol) == ("__future__", "annotations"):
            self._reannotate(path, jobs, chain)
        if part.role is Role.IMPORT and not self._loading.loads_nothing_new(path, part):
            self._search.select(
                jobs & self._watchers.of(part), Ground.USES, (*chain, "code that watches imports")
            )
        old, new = self._program.old(path), self._program.new(path)
        swapped = not (makes_alike(old, part) and makes_alike(new, part))
        for dependent in built_on(old, new, part) if swapped and part.role is not Role.IMPORT else ():
            self._search.select(jobs, Ground.LOADS, (*chain, label(path, dependent)))
        self._search.rebind(path, part, jobs, chain, swapped and part.role is Role.IMPORT)

    def _follow_docstring(self, path: str, part: Part, jobs: int, chain: Chain) -> None:
        """Libraries build schemas and help texts from the docstrings of what they are given."""
        program, subject = self._program, (stem(path), *part.owner, *part.names)[-1]
        if part.full_name and not any(each.full_name == part.full_name for each in program.old(path)):
            return  # what it describes is new, and is followed as such
        names = (part.full_name or subject, f"*.{subject}", *part.owner)
        readers = union(jobs_in(program.recording.documented, name) for name in names)
        readers |= program.inspectors(path, part) if part.names else 0
        readers |= jobs_in(program.recording.names, "__doc__") | self._search.data.readers("__doc__")
        self._search.select(jobs & readers, Ground.USES, (*chain, "code that reads it"))
        for site in program.showing(Sign.DOCSTRINGS):
            names_it = subject in site.part.uses.variables or program.has_attribute(site.part.uses, subject)
            if site.part.role is Role.BODY or site.path == path or names_it:
                self._search.follow_use(site, jobs, chain)
        for each in program.new(path):
            if (each.role, each.full_name) == (Role.DEFINITION, part.full_name) and each.makers:
                self._search.rebind(path, each, jobs, chain, False)
        for head in self._search.classes.around(path, part):
            if not self._search.classes.is_self_contained(head):
                self._search.rebind(path, head.part, jobs, chain, False)
        for heir in self._search.members.exposed_heirs(path, part):
            for site in (heir, *program.users(heir.part.name)):
                if site.part.role is Role.BODY or self._question.is_among_tests(site.path):
                    self._search.select(
                        jobs & program.runners(site), Ground.USES, (*chain, label(site.path, site.part))
                    )
        if not part.full_name:
            self._search.select(
                jobs & jobs_in(program.recording.exposed, path), Ground.USES, (*chain, "a library")
            )

    def _reannotate(self, path: str, jobs: int, chain: Chain) -> None:
        """Handle an added or removed `from __future__ import annotations`, which changes every annotation."""
        if not self._program.loaders(path):
            return
        for part in self._program.new(path):
            if part.role in DECORATED or (part.role is Role.STATEMENT and part.only_binds):
                self._search.rebind(path, part, jobs, chain, False)

    def _add_import(self, path: str, part: Part, jobs: int, chain: Chain) -> None:
        program, links = self._program, self._search.links
        origins, submodules = links.origins(path, part), links.submodules(path, part)
        if not origins and not submodules:
            self._search.select(jobs & ~self._loading.proven_importers(part), Ground.LOADS, chain)
            return
        for target in (*origins, *submodules):
            for file in (*program.modules.packages_above(target), target):
                self._load(file, jobs, chain)
        symbol = part.symbol
        if self._loading.closes_a_cycle(path, part):
            self._search.select(jobs, Ground.LOADS, (*chain, "an import cycle"))
        if symbol and not submodules:
            names = {name for origin in origins for name in links.names_in(origin, public=symbol == "*")}
            is_early = any(self._loading.may_lack(origin, symbol, path) for origin in origins)
            if symbol not in {"*", *names} or (
                is_early and not self._loading.is_imported_already(path, part)
            ):
                self._search.select(jobs, Ground.LOADS, chain)
            elif symbol == "*":
                self._search.queue += (ChangedName(path, name, False, jobs, chain) for name in sorted(names))

    def _load(self, path: str, jobs: int, chain: Chain) -> None:
        """Treat all the top-level code of `path` as added, for the jobs that did not load it before."""
        program = self._program
        if not (jobs := self._search.first_time(("load", path), jobs & ~program.loaders(path))):
            return
        parts = program.versions.now(path)
        if parts is None:
            self._search.select(jobs, Ground.LOADS, (*chain, path))
            return
        self._follow_edit(
            path, Edit(parts, {}, frozenset(), tuple(p for p in parts if p.role is not Role.BODY)), jobs
        )
        for package in program.modules.packages_above(path)[-1:]:
            self._search.queue.append(ChangedName(package, stem(path), False, jobs, chain))

    def _remove_import(self, path: str, part: Part, jobs: int, chain: Chain) -> None:
        program, links = self._program, self._search.links
        remaining = certain_imports(program.new(path))
        kept = {target for each in remaining for target in links.targets(path, each)}
        targets = links.targets(path, part)
        for target in sorted(set(targets) - kept - {*program.modules.packages_above(path)}):
            self._search.select(
                jobs & ~self._loading.other_loaders(target, path), Ground.LOADS, (*chain, target)
            )
        if part.name == "*":
            names = {name for origin in targets for name in links.names_in(origin, public=True, now=False)}
            self._search.queue += (ChangedName(path, name, True, jobs, chain) for name in sorted(names))
        used = any(part.name in (*each.uses.variables, *each.needs.variables) for each in program.old(path))
        for_its_effect = not used or ("." in part.module and not part.symbol)
        stays = any((each.module, each.symbol) == (part.module, part.symbol) for each in remaining)
        if not targets and for_its_effect and not stays:
            # The import may have been there for a side effect, such as patching or registering something.
            self._search.select(
                jobs & ~self._loading.proven_importers(part, is_removed=True), Ground.LOADS, chain
            )


def _changed_code(program: Program, path: str, edit: Edit) -> Iterator[tuple[int, str]]:
    """Yield the jobs that ran each changed function, with its location. Nested functions count separately."""
    for index, line in edit.bodies.items():
        site = Site(path, index, program.old(path)[index])
        for then, now in edit.nested.get(index, {}).items():
            yield program.runners_at(path, then), f"{path}:{now} a function in {site.part.full_name}"
        if index not in edit.nested:
            yield program.runners(site), f"{path}:{line} {site.part.full_name}"
