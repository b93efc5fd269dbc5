"""Starting this machine's first warm server, before the rest of the runner is even imported."""

import dataclasses
import os
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from testrunner import system
from testrunner.app.options import Options
from testrunner.app.steps import chance, secrets
from testrunner.app.workspace import Workspace
from testrunner.errors import RunnerError
from testrunner.execution.controller import Controller
from testrunner.execution.host import Host
from testrunner.execution.recipes import Invocation
from testrunner.execution.scratch import lack_of_room
from testrunner.execution.servers.hints import PreloadHints
from testrunner.execution.servers.kept import KeptServers
from testrunner.execution.tasks import Stop
from testrunner.model import Settings
from testrunner.project import durations, sizes, test_files
from testrunner.project.source_index import SourceIndex
from testrunner.protocol import coverage_run
from testrunner.protocol.case_ids import module_of

if TYPE_CHECKING:
    from testrunner.app.steps.passes import Passes
    from testrunner.execution.daemon.server import Visit
    from testrunner.impact.traces.open_watch import OpenWatch

FLAGS = ("isolation", "timeout", "retries")
SETTINGS = (*FLAGS, "split")
_GUESSED_MODULES = 6
_SEARCHED_FOLDERS = 100


@dataclass(frozen=True)
class Startup:
    host: Host
    invocation: Invocation
    sources: SourceIndex
    hints: PreloadHints
    controller: Controller  # only a run starts it
    watch: "OpenWatch | None"  # for --record and --changed
    passes: "Passes | None"
    visit: "Visit | None"  # only if it keeps servers


@contextmanager
def start(
    workspace: Workspace, options: Options, passes: "Passes | None" = None, visit: "Visit | None" = None
) -> Iterator[Startup]:
    """Start the host. A `RunnerError` in the block is masked, or replaced if the cause is a full disk."""
    idle = workspace.config.keep_warm
    kept = visit.kept if visit and (idle is None or durations.seconds(idle)) else None
    invocation, cache = _invocation(workspace, options, kept), workspace.state / "cache"
    cores = 1 if options.interactive else workspace.config.jobs or 0
    if options.numprocesses is not None:  # as in pytest, a typed -n auto overrides the one in `addopts`
        cores = cores or system.usable_cores()
    host = Host(workspace.root, cores or system.usable_cores(), kept=kept)
    with ExitStack() as cleanup:
        (visit.afterwards if visit and not options.interactive else cleanup).callback(host.close)
        watch = (
            _watch_opens(workspace, passes, cleanup) if options.traces and options.cluster is None else None
        )
        if options.coverage_run:
            shutil.copy(options.coverage_run / coverage_run.SETTINGS_FILE, host.scratch.artifacts)
        host.warm_up(invocation)
        if passes and not options.waits:
            passes.check_surroundings()
        sources = SourceIndex(workspace.root, cache)
        hints = PreloadHints(workspace.root, sources, cache)
        cleanup.callback(sources.save)
        cleanup.callback(hints.save)
        controller = Controller(host, invocation, partial(print, file=sys.stderr), cores)
        cleanup.callback(controller.finish, Stop().request())  # so that its hooks stop what they started
        try:
            yield Startup(
                host,
                invocation,
                sources,
                hints,
                controller,
                watch,
                passes,
                visit if kept else None,
            )
        except RunnerError as error:
            if full := lack_of_room(host.scratch.path):
                raise full from None
            error.args = secrets.masker(workspace, options, host.scratch.path).value(error.args)
            raise


def _watch_opens(workspace: Workspace, passes: "Passes | None", cleanup: ExitStack) -> "OpenWatch":
    from testrunner.impact.traces.open_watch import OpenWatch

    workspace.ask_git_now()  # or the files that git reads would count for the first jobs
    tree = passes.tree if passes else workspace.tree
    return cleanup.enter_context(closing(OpenWatch(tree.top, [*tree.tracked, *tree.untracked])))


def guess_libraries(workspace: Workspace, options: Options, started: Startup) -> None:
    """Have the libraries of a few likely modules imported while pytest lists the rest.

    This is skipped if anything but paths may narrow the run, since a wrong guess wastes a second.
    """
    root, invocation = workspace.root, started.invocation
    by_name = (options.selectors or options.include) and not invocation.targets
    by_change = options.determine_from or options.changed_since or options.last_failed or options.changed
    by_rule = workspace.config.rule or options.first or options.last or options.plan
    if by_name or by_change or by_rule or started.visit or options.dry_run or options.cluster is not None:
        return
    starts = invocation.targets or [name for name in ("tests", "test") if (root / name).is_dir()] or ["."]
    found = (path for start in starts for path in test_files.under(root / start, _SEARCHED_FOLDERS))
    modules = [Path(os.path.relpath(path, root)).as_posix() for path in islice(found, _GUESSED_MODULES)]
    demand = started.hints.guess(modules, invocation.defaults.timeout)
    started.host.servers.expect({started.host.recipe(invocation.defaults, invocation): demand})


def open_workspace(options: Options) -> Workspace:
    """This also sorts the words after pytest's options into values and selectors."""
    names = ("store", "history_key", "jobs", "memory", "keep_warm", *FLAGS)
    workspace = Workspace.open(options.root, **{name: getattr(options, name) for name in names})
    if options.changed and not options.record:
        workspace = dataclasses.replace(workspace, asks_git=False)
    if options.pytest_options:
        from testrunner.app.steps import pytest_options

        pytest_options.resolve(workspace, options)
    if options.only:
        options.selectors, options.include = options.only, []
    return workspace


def _invocation(workspace: Workspace, options: Options, kept: KeptServers | None) -> Invocation:
    return Invocation(
        defaults=Settings(**defaults(workspace, options)),
        targets=_targets(workspace, options),
        passthrough=tuple(options.passthrough),
        typed=options.typed,
        is_whole_project=options.starts_here,
        keyword=options.keyword or "",
        marker=options.marker or "",
        no_capture=options.no_capture,
        pdb=options.pdb,
        trace=options.traces,
        coverage=options.coverage,
        notes_generators=options.notes_generators,
        memory=sizes.in_bytes(workspace.config.memory) if workspace.config.memory else None,
        hash_seed=_hash_seed(workspace, options, kept),
    )


def _hash_seed(workspace: Workspace, options: Options, kept: KeptServers | None) -> int:
    if (given := os.environ.get("PYTHONHASHSEED", "")).isdecimal():
        return int(given)
    if options.run_seed:
        return options.run_seed[0]
    # Pieces of a module may be collected on different machines, and sets must come out in one order on all.
    if options.shard or options.shard_from_env:
        return zlib.crc32(workspace.checkout.commit.encode()) or 1
    return kept.hash_seed if kept else chance.new_seed()


def defaults(workspace: Workspace, options: Options) -> dict[str, Any]:
    """The settings of a job that no rule matches. Jobs start in the root, unless pytest was given paths elsewhere."""
    given = {name: value for name in SETTINGS if (value := getattr(workspace.config, name)) is not None}
    here = os.path.relpath(Path.cwd(), workspace.root)
    return given | ({"cwd": here} if (options.controller or options.starts_here) and here != "." else {})


def locate(workspace: Workspace, selector: str) -> str | None:
    """Return the path before a selector's `::`, relative to the root. None if no such path exists."""
    for base in (Path.cwd(), workspace.root):
        path = os.path.normpath(base / module_of(selector).replace("\\", "/"))
        if selector and os.path.exists(path):
            return Path(os.path.relpath(path, workspace.root)).as_posix()
    return None


def _targets(workspace: Workspace, options: Options) -> tuple[str, ...]:
    """Return the paths at which pytest starts to collect. Empty unless every selector is an existing path."""
    included = [locate(workspace, selector) for selector in (*options.selectors, *options.include)]
    others = [*options.exclude, *options.bring_to_front, *filter(None, (options.first, options.last))]
    if None in included or not all(locate(workspace, selector) for selector in others):
        return ()
    return tuple(dict.fromkeys(filter(None, included)))
