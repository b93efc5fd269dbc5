"""Finding the project's modules, and turning the flags and rules into a selection of jobs."""

import os
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from testrunner import system
from testrunner.app.steps import guard, secrets, split_permission
from testrunner.app.workspace import Workspace
from testrunner.cli.options import Options
from testrunner.errors import UsageError, suggestion
from testrunner.execution.attempt.environment import Invocation
from testrunner.execution.host import Host
from testrunner.execution.tasks import Collected, Progress, Slot, Stop, Task
from testrunner.model import Job, Selection, Settings, Source, Survey
from testrunner.planning import selection
from testrunner.planning.selectors import Match, Selectors
from testrunner.planning.splitting import Permission
from testrunner.project.config import Rule
from testrunner.project.source_index import SourceIndex
from testrunner.protocol.case_ids import lies_under, misnamed
from testrunner.protocol.secret_values import may_be_same

_FLAGS = ("isolation", "timeout", "retries")
_SETTINGS = (*_FLAGS, "split")
_MOST_PATTERNS = 5


@dataclass(frozen=True)
class Discovered:
    selection: Selection
    sources: Mapping[str, Source]
    survey: Survey
    selectors: Selectors
    permission: Permission

    def resolve(self, selector: str, flag: str = "") -> tuple[str, ...]:
        return self.selectors.resolve(selector, flag).modules


def open_workspace(options: Options) -> Workspace:
    names = ("store", "history_key", "jobs", *_FLAGS)
    return Workspace.open(**{name: getattr(options, name) for name in names})


def invocation(workspace: Workspace, options: Options) -> Invocation:
    # Pieces of a module may be collected on different machines, and sets must come out in one order on all.
    sharded = options.shard or options.shard_from_env
    entropy = workspace.checkout.commit.encode() if sharded else os.urandom(8)
    return Invocation(
        targets=_targets(workspace, options),
        passthrough=tuple(options.passthrough),
        keyword=options.keyword or "",
        marker=options.marker or "",
        no_capture=options.no_capture,
        pdb=options.pdb,
        trace=options.record,
        coverage=options.coverage,
        hash_seed=zlib.crc32(entropy) or 1,
    )


@contextmanager
def open_host(workspace: Workspace, options: Options) -> Iterator[Host]:
    """This machine, with its first warm server already starting."""
    cache = workspace.state / "cache"
    sources = SourceIndex(workspace.root, cache)
    cores = 1 if options.interactive else workspace.config.jobs or system.usable_cores()
    host = Host(
        workspace.root,
        cache,
        invocation(workspace, options),
        Settings(**_defaults(workspace)),
        sources,
        cores,
    )
    try:
        with guard.explaining(workspace, options, host.scratch):
            yield host
    finally:
        host.close()
        sources.save()


def discover(workspace: Workspace, options: Options, host: Host | None = None) -> Discovered:
    if host is None:
        with open_host(workspace, options) as own:
            return discover(workspace, options, own)
    rules = workspace.config.rule
    selection.check_tags([*options.tag, *options.exclude_tag], rules)
    survey = _survey(workspace, options, host)
    _check_arguments(workspace, options, survey, host.invocation.targets)
    unlisted = _scripts(workspace.root, rules) - set(survey.modules)
    modules = [*survey.modules, *sorted(unlisted)]
    _check_names(survey.misnamed or misnamed(unlisted))
    root = workspace.root
    starts = (survey.packages.get(target, target) for target in survey.targets)
    folders = [Path(os.path.relpath(start, root)).as_posix() for start in starts]
    selectors = Selectors(modules, root.as_posix(), Path.cwd().relative_to(root).as_posix(), folders)
    permission = split_permission.permission(workspace, options, survey)
    request = _request(workspace, options, selectors, permission)
    rules_of, idle = _rules_by_module(rules, Selectors(modules, test_folders=folders))
    grouping = permission.workers and permission.dist == "loadgroup"
    marks = [*survey.linking_marks, *["xdist_group"] * grouping]
    chosen = selection.select(
        modules, unlisted, rules_of, host.sources, request, partial(_links, root, marks)
    )
    if idle and not host.invocation.targets:  # given paths, pytest has not looked at the other modules
        chosen = replace(chosen, notes=(*chosen.notes, _describe_idle(idle)))
    for job in chosen.jobs:
        if job.settings.cwd and not job.settings.setup and not (root / job.settings.cwd).is_dir():
            raise UsageError(
                f"the cwd {job.settings.cwd!r} of {job.module} is no folder. Give it from {root}."
            )
    host.focus([module for job in chosen.jobs for module in job.modules])
    _check_cases(chosen.jobs, host, narrowed=bool(options.keyword or options.marker or options.passthrough))
    return Discovered(chosen, host.sources, survey, selectors, permission)


def _defaults(workspace: Workspace) -> dict[str, Any]:
    return {name: value for name in _SETTINGS if (value := getattr(workspace.config, name)) is not None}


def _locate(workspace: Workspace, selector: str) -> str | None:
    """The existing path, from the root, that a selector starts with."""
    for base in (Path.cwd(), workspace.root):
        path = os.path.normpath(base / selector.partition("::")[0].replace("\\", "/"))
        if selector and os.path.exists(path):
            return Path(os.path.relpath(path, workspace.root)).as_posix()
    return None


def _targets(workspace: Workspace, options: Options) -> tuple[str, ...]:
    """Where all selectors are paths, pytest starts from them, as it would on its own command line."""
    included = [_locate(workspace, selector) for selector in (*options.selectors, *options.include)]
    others = [*options.exclude, *options.bring_to_front, *filter(None, (options.first, options.last))]
    if None in included or not all(_locate(workspace, selector) for selector in others):
        return ()
    return tuple(dict.fromkeys(filter(None, included)))


def _survey(workspace: Workspace, options: Options, host: Host) -> Survey:
    try:
        return host.survey()
    except UsageError:
        if not options.passthrough or not any(
            r.framework == "script" or r.drop_args for r in workspace.config.rule
        ):
            raise
    # The arguments after `--` may be meant for the scripts alone.
    return host.survey(drop_args=[argument.partition("=")[0] for argument in options.passthrough])


def _check_arguments(workspace: Workspace, options: Options, survey: Survey, given: Sequence[str]) -> None:
    if survey.rewrites_tests and not options.dry_run:
        raise UsageError(
            "inline-snapshot is set to rewrite source files, and several processes would corrupt them. "
            "Update snapshots with plain pytest, or add `-- --inline-snapshot=report`."
        )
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
    """Ids, timings and plans name files in UTF-8, so another reading of a name would match none of them."""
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


def _describe_idle(patterns: Sequence[str]) -> str:
    shown = ", ".join(map(repr, patterns[:_MOST_PATTERNS]))
    more = f" and {len(patterns) - _MOST_PATTERNS} more" if len(patterns) > _MOST_PATTERNS else ""
    return f"No module fits {shown}{more} in the `match` of a rule. Correct or remove it in pyproject.toml."


def _links(root: Path, marks: Sequence[str], modules: Sequence[str]) -> list[tuple[str, str]]:
    if not marks or len(modules) < 2:
        return []
    from testrunner.planning import linked_modules

    return linked_modules.linked_modules(
        ((module, split_permission.module_text(root, module)) for module in modules), marks
    )


def _request(
    workspace: Workspace, options: Options, selectors: Selectors, permission: Permission
) -> selection.Request:
    options = secrets.hide_in_selectors(workspace, options)

    def excluded(selector: str) -> Match:
        harmless = _locate(workspace, selector) and not selectors.find(selector)
        return Match(()) if harmless else selectors.resolve(selector, "--exclude")

    flags = {name: getattr(options, name) for name in _FLAGS if getattr(options, name) is not None}
    variables = [name for name in _SETTINGS if os.environ.get(f"TESTRUNNER_{name.upper()}")]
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
        defaults=_defaults(workspace),
        permission=permission,
        forced={
            **{name: getattr(workspace.config, name) for name in variables},
            **flags,
            **({"framework": "pytest"} if options.pytest else {}),
        },
    )


def _check_cases(jobs: Sequence[Job], host: Host, *, narrowed: bool) -> None:
    """Refuse a selector that names no case. Only a collection can tell, so those modules get one of their own."""
    plain = [job for job in jobs if not (job.settings.distributed or job.settings.setup or narrowed)]
    named = [job for job in plain if job.select or job.deselect]
    if not named:
        return
    host.prepare(named)
    for job in named:
        heard: list[Progress] = []
        listing = Task(replace(job, select=(), deselect=(), splittable=False), job.settings, list_only=True)
        host.run(listing, Slot("", (0,)), heard.append, Stop())
        cases = [name for news in heard if isinstance(news, Collected) for name in news.cases or ()]
        for selector in (*job.select, *job.deselect) if cases else ():
            if "::" in selector and not any(
                lies_under(c, {selector}) or may_be_same(c, selector) for c in cases
            ):
                names = sorted({case.partition("::")[2].partition("[")[0] for case in cases})
                near = suggestion(selector.partition("::")[2], names) or " Check its spelling."
                raise UsageError(f"{selector!r} names no case.{near}")
