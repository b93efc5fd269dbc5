"""The jobs that may check which modules get imported, as a test of start-up time does."""

from functools import cached_property, partial

from testrunner.impact.by_traces.program import Program, Site, union
from testrunner.impact.outlines.parts import Part, Role, Sign
from testrunner.impact.question import Question
from testrunner.impact.traces.stored_form import jobs_in

_HOOKS = ("__import__", "meta_path", "importtime")


class ImportWatchers:
    def __init__(self, question: Question, program: Program) -> None:
        self._question, self._program = question, program

    def of(self, statement: Part) -> int:
        """Those that may notice this import. Code that only looks a module up in `sys.modules` must name it."""
        top, *below = statement.module.split(".")
        names = {*below, statement.symbol, *([] if below and self._program.is_ours(top) else [top])}
        sites = self._among_tests(self._program.showing(Sign.LOADED_MODULES))
        naming = (
            site
            for site in sites
            if {Sign.ANY_MODULE, Sign.COMPUTED_IMPORT}.intersection(site.part.uses.signs)
            or any(names.intersection(part.uses.words) for part in self._at_hand(site))
        )
        return self._of_all | union(map(self._program.runners, naming))

    @cached_property
    def _of_all(self) -> int:
        program = self._program
        sites = (site for name in _HOOKS for site in self._among_tests(program.mentioning(name)))
        in_strings = partial(jobs_in, program.recording.names)
        patching = in_strings("__import__") & in_strings("builtins")
        return union(map(program.runners, sites)) | in_strings("modules") | in_strings("meta_path") | patching

    def _at_hand(self, site: Site) -> list[Part]:
        """The parts of its file from which the code may get a module's name. A helper may get it from any."""
        parts = self._program.old(site.path)
        is_case = site.part.name.startswith("test")
        return [part for part in parts if not is_case or part.role is not Role.BODY or part == site.part]

    def _among_tests(self, sites: list[Site]) -> list[Site]:
        return [site for site in sites if self._question.is_among_tests(site.path)]
