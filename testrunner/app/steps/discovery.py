"""Finding the project's modules, and turning the flags and rules into a selection of jobs."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from testrunner.app.options import Options
from testrunner.app.steps import secrets, split_permission, startup
from testrunner.app.steps.startup import Startup
from testrunner.app.workspace import Workspace
from testrunner.errors import UsageError, suggestion
from testrunner.execution import questions, single_task
from testrunner.execution.local_executor import LocalExecutor
from testrunner.execution.tasks import Slot, Stop
from testrunner.model import Job, Selection
from testrunner.planning import selection
from testrunner.planning.selectors import Match, Selectors
from testrunner.planning.splitting import Permission
from testrunner.project.config import Rule
from testrunner.project.source_index import SourceIndex
from testrunner.protocol.case_ids import lies_under, misnamed
from testrunner.protocol.journal import Survey
from testrunner.protocol.secret_values import may_be_same
from testrunner.reporting.text import first_few

_MOST_PATTERNS = 5


class Lister(Protocol):
    def __call__(self, job: Job, number: int = 0, stop: Stop | None = None) -> list[str]:
        """Collect the job's modules in the slot of that number. Empty if that fails or needs set-up."""


@dataclass(frozen=True)
class Discovered:
    selection: Selection
    sources: SourceIndex
    local: LocalExecutor
    selectors: Selectors
    permission: Permission
    list_cases: Lister

    @property
    def known_modules(self) -> set[str]:
        """The modules that a timing file may name: those that pytest found, and those that rules add."""
        return {
            *self.local.survey.modules,
            *(module for job in self.selection.jobs for module in job.modules),
        }

    def resolve(self, selector: str, flag: str = "") -> tuple[str, ...]:
        return self.selectors.resolve(selector, flag).modules


def discover_and_close(workspace: Workspace, options: Options) -> Discovered:
    """Discover, and then shut the warm servers down. This is for commands that run no test."""
    with startup.start(workspace, options) as started:
        return discover(workspace, options, started, ask_pytest(workspace, options, started))


def ask_pytest(workspace: Workspace, options: Options, started: Startup, *, to_run: bool = False) -> Survey:
    """A command that is `to_run` tests starts the controller, which lists the modules too."""
    rules = workspace.config.rule
    selection.check_tags([*options.tag, *options.exclude_tag], rules)
    has_scripts = any(rule.framework == "script" or rule.drop_args for rule in rules)
    if options.controller:
        return started.controller.join(options.controller)
    if to_run:
        junit = os.path.abspath(options.junit_xml) if options.junit_xml else ""
        return started.controller.start(junit, has_scripts=has_scripts)
    return questions.survey(started.host, started.invocation, has_scripts=has_scripts)


def discover(
    workspace: Workspace, options: Options, started: Startup, survey: Survey, *, to_run: bool = False
) -> Discovered:
    rules = workspace.config.rule
    local = LocalExecutor(started.host, started.invocation, survey, started.hints)
    options.project_options = survey.project_options
    _check_flags(options)
    _check_arguments(workspace, survey, started.invocation.targets)
    unlisted = _scripts(workspace.root, rules) - set(survey.modules)
    modules = [*survey.modules, *sorted(unlisted)]
    _check_names(survey.misnamed or misnamed(unlisted))
    root = workspace.root
    starts = (survey.packages.get(target, target) for target in survey.targets)
    folders = [Path(os.path.relpath(start, root)).as_posix() for start in starts]
    selectors = Selectors(
        modules, root.as_posix(), Path(os.path.relpath(Path.cwd(), root)).as_posix(), folders
    )
    permission = split_permission.permission(workspace, options, survey)
    request = _request(workspace, options, selectors, permission, survey)
    rules_of, unmatched = _rules_by_module(rules, Selectors(modules, test_folders=folders))
    chosen = selection.select(
        modules, unlisted, rules_of, {module: started.sources.marks(module) for module in modules}, request
    )
    if (
        unmatched and not started.invocation.targets
    ):  # given paths, pytest has not looked at the other modules
        chosen = replace(chosen, notes=(*chosen.notes, _describe_unmatched(unmatched)))
    for job in chosen.jobs:
        if job.settings.cwd and not job.settings.setup and not (root / job.settings.cwd).is_dir():
            raise UsageError(
                f"the cwd {job.settings.cwd!r} of {job.module} is no folder. Give it from {root}."
            )
    list_cases = partial(_list_cases, local, started.controller.equip if to_run else None)
    found = Discovered(chosen, started.sources, local, selectors, permission, list_cases)
    if not (options.keyword or options.marker or options.passthrough):
        _check_cases(found)
    return found


def _check_flags(options: Options) -> None:
    """Refuse a flag that is both ours and the project's, unless the project gets it too."""
    passed_on = {word.partition("=")[0] for word in options.passthrough}
    for flag in (word.partition("=")[0] for word in options.our_words if word.startswith("--")):
        if flag in options.project_options and flag not in passed_on:
            raise UsageError(
                f"{flag} is ambiguous: this project defines it for pytest, and testrunner has it too. "
                f"For the project's, write it after `--`. For testrunner's, write {options.spelled(flag)}."
            )


def _check_arguments(workspace: Workspace, survey: Survey, given: Sequence[str]) -> None:
    ours = {os.path.normpath(workspace.root / target) for target in given}
    if ours and (other := next((target for target in survey.targets if target not in ours), "")):
        raise UsageError(f"pytest's arguments also name {other}. Give it before `--`, with the other tests.")


def _scripts(root: Path, rules: Sequence[Rule]) -> set[str]:
    """The files that `script` rules name, whether or not pytest would collect them."""
    found: set[Path] = set()
    for pattern in (pattern for rule in rules if rule.framework == "script" for pattern in rule.match):
        glob = f"{pattern}/*" if pattern.endswith("**") else pattern
        if os.path.isabs(glob) or not glob.strip("./"):
            raise UsageError(f"a rule matches {pattern!r}. Give a path or glob from the project's root.")
        _check_names(misnamed([glob]))
        found.update(root.glob(glob))
        found.update(
            path
            for folder in ("", "test/", "tests/")
            for path in root.glob(f"{folder}{glob}.py")
            if "*" not in glob
        )
    scripts = (
        path for path in found if path.suffix == ".py" and path.name not in ("__init__.py", "conftest.py")
    )
    return {path.relative_to(root).as_posix() for path in scripts}


def _check_names(misnamed: str) -> None:
    """Refuse a path that does not decode as UTF-8 here, since ids, timings and plans would not match it."""
    if not misnamed:
        return
    encoding = sys.getfilesystemencoding()
    if encoding == "utf-8":
        raise UsageError(f"the name of {misnamed} is not UTF-8. Rename it.")
    raise UsageError(
        f"the name of {misnamed} is not ASCII, and this locale reads file names as {encoding}. "
        "Set LC_ALL=C.UTF-8 or PYTHONUTF8=1."
    )


def _rules_by_module(rules: Sequence[Rule], selectors: Selectors) -> tuple[dict[str, list[Rule]], list[str]]:
    """Each module's rules, and the patterns that fit no module."""
    fitting = {pattern: selectors.matching(pattern) for rule in rules for pattern in rule.match}
    rules_of = defaultdict(list)
    for rule in rules:
        for module in {module for pattern in rule.match for module in fitting[pattern]}:
            rules_of[module].append(rule)
    return rules_of, [pattern for pattern, modules in fitting.items() if not modules]


def _describe_unmatched(patterns: Sequence[str]) -> str:
    shown = first_few(list(map(repr, patterns)), _MOST_PATTERNS)
    return f"No module fits {shown} in the `match` of a rule. Correct or remove it in pyproject.toml."


def _request(
    workspace: Workspace, options: Options, selectors: Selectors, permission: Permission, survey: Survey
) -> selection.Request:
    options = secrets.hide_in_selectors(workspace, options)

    def excluded(selector: str) -> Match:
        harmless = startup.locate(workspace, selector) and not selectors.find(selector)
        return Match(()) if harmless else selectors.resolve(selector, "--exclude")

    flags = {name: getattr(options, name) for name in startup.FLAGS if getattr(options, name) is not None}
    variables = [name for name in startup.SETTINGS if os.environ.get(f"TESTRUNNER_{name.upper()}")]
    return selection.Request(
        include=[selectors.resolve(selector) for selector in (*options.selectors, *options.include)],
        exclude=[excluded(selector) for selector in options.exclude],
        first=selectors.resolve(options.first, "--first") if options.first else None,
        last=selectors.resolve(options.last, "--last") if options.last else None,
        jit=options.jit,
        tags=options.tag,
        exclude_tags=[*options.exclude_tag, *["jit-executor"] * options.exclude_jit_executor],
        backends=options.backend,
        platforms=workspace.platforms,
        ignore_win_blocklist=options.ignore_win_blocklist,
        defaults=startup.defaults(workspace, options),
        permission=permission,
        linking_marks=[
            *survey.linking_marks,
            *["xdist_group"] * permission.keeps_groups,
        ],
        forced={
            **{name: getattr(workspace.config, name) for name in variables},
            **flags,
            **({"framework": "pytest"} if options.pytest else {}),
        },
    )


def _list_cases(
    local: LocalExecutor,
    equip: Callable[[Slot], Slot] | None,
    job: Job,
    number: int = 0,
    stop: Stop | None = None,
) -> list[str]:
    if not _is_plain(job):
        return []
    slot, whole = Slot("", (0,), number=number), replace(job, select=(), deselect=(), splittable=False)
    listing = single_task.run(local, whole, equip(slot) if equip else slot, stop, list_only=True)
    return [case.id for case in listing.cases if listing.collected]


def _is_plain(job: Job) -> bool:
    return not (job.settings.distributed or job.settings.setup)


def names_a_case(selector: str, cases: Sequence[str]) -> bool:
    return selector in cases or any(lies_under(c, {selector}) or may_be_same(c, selector) for c in cases)


def _check_cases(found: Discovered) -> None:
    """Refuse a selector that names no case. Finding out takes an extra collection of its module."""
    named = [job for job in found.selection.jobs if _is_plain(job) and (job.select or job.deselect)]
    if named:
        found.local.prepare(named)
    for job in named:
        cases = found.list_cases(job)
        for selector in (*job.select, *job.deselect) if cases else ():
            check_case(selector, cases)


def check_case(selector: str, cases: Sequence[str]) -> None:
    if "::" in selector and not names_a_case(selector, cases):
        names = sorted({case.partition("::")[2].partition("[")[0] for case in cases})
        near = suggestion(selector.partition("::")[2], names) or " Check its spelling."
        raise UsageError(f"{selector!r} names no case.{near}")
