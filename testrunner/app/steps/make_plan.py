"""Making the plan, from inputs that every shard shares: a plan file, a times file, a pin or the source."""

import hashlib
import os

import msgspec
from msgspec.structs import replace

from testrunner import system
from testrunner.app.options import Options
from testrunner.app.steps import plan_file, secrets
from testrunner.app.steps.discovery import Discovered
from testrunner.app.workspace import Workspace
from testrunner.errors import RunnerError, UsageError
from testrunner.files import read_bytes
from testrunner.history import pins, summary
from testrunner.history.pins import Pin
from testrunner.history.store import Store, StoreError
from testrunner.model import PLAN_VERSION, Evidence, Job, Plan, Selection, Timings
from testrunner.planning import ci_shard, estimates, sharding
from testrunner.project import git


def which_shard(options: Options) -> tuple[int, int] | None:
    if not options.shard and not options.shard_from_env:
        return None
    index, count = options.shard or ci_shard.from_environment(os.environ)
    if count > sharding.MAX_SHARDS:
        raise UsageError(f"{count} shards are over the limit of {sharding.MAX_SHARDS}. Use fewer.")
    return index, count


def for_run(
    workspace: Workspace, options: Options, found: Discovered, count: int | None
) -> tuple[Plan, Timings]:
    """The plan, and the timings behind it. `count` is the number of shards, or None for an unsharded run."""
    if options.plan or (count and not options.times):
        workspace.require_git("a shard")
    if options.plan:
        plan = plan_file.adopt(options.plan, workspace.checkout.commit, found.selection, count)
        if "-" in plan.id and plan.id != _plan_id(plan.shards, options):
            raise UsageError(f"{options.plan} was planned with other -k or -m. Give the shards the same.")
        return replace(plan, id=_plan_id(plan.shards, options)), Timings()
    if count is None:
        inputs = snapshot(workspace, options, found, cores=1, shared=False)
    elif not options.times and (store := workspace.shared_store):
        inputs = _pinned(store, workspace, options, found, count)
    else:
        if not options.times:
            _require_committed(workspace)
        # Nothing is pinned, so other shards could see other core counts and stored traces. Use neither.
        inputs = snapshot(workspace, options, found, workspace.config.shard_cores or 1, use_store=False)
    selection = select(workspace, options, found, inputs)
    if count:
        selection = estimated(selection, found, inputs)
    return plan_of(workspace, options, selection, inputs, count), inputs.timings


def snapshot(
    workspace: Workspace,
    options: Options,
    found: Discovered,
    cores: int,
    *,
    shared: bool = True,
    use_store: bool = True,
) -> Pin:
    """Read the current planning inputs. Timings come from --times, else the store, else the times file."""
    notes: list[str] = []
    timings, basis = Timings(), "the source"
    if shared and use_store and not options.times and (store := workspace.shared_store):
        stored = summary.read(store, workspace.history_key, workspace.warn).timings.jobs
        wanted = {name for job in found.selection.jobs for name in (job.key, *job.modules)}
        if known := {key: timing for key, timing in stored.items() if key in wanted}:
            timings, basis = Timings(known), f"the history of {workspace.history_key} in {store.url}"
    if not timings.jobs and (options.times or (workspace.root / workspace.config.times_file).exists()):
        timings, basis = _read_times(workspace, options, found, notes)
    evidence = Evidence()
    if options.selects_by_change:
        from testrunner.app.steps import select_by_change

        evidence = select_by_change.gather(workspace, options, shared=shared, use_store=use_store)
    return Pin(pins.VERSION, timings, evidence, cores, basis, tuple(notes))


def select(workspace: Workspace, options: Options, found: Discovered, inputs: Pin) -> Selection:
    """Narrow the selection to the jobs that the changed files can affect, if the flags ask for that."""
    if not options.selects_by_change:
        return found.selection
    from testrunner.app.steps import select_by_change

    return select_by_change.apply(workspace, options, found.selection, found.sources, inputs.evidence)


def estimated(selection: Selection, found: Discovered, inputs: Pin) -> Selection:
    """Give each job its estimated duration, from inputs that are the same on every shard."""
    return replace(selection, jobs=estimates.estimate(selection.jobs, inputs.timings, found.sources))


def plan_of(
    workspace: Workspace, options: Options, selection: Selection, inputs: Pin, count: int | None
) -> Plan:
    jobs = selection.jobs
    shards = sharding.partition(jobs, inputs.timings, count, inputs.cores) if count else (jobs,)
    return Plan(
        version=PLAN_VERSION,
        id=_plan_id(shards, options),
        shards=shards,
        omissions=selection.omissions,
        reasons=selection.reasons,
        notes=(*selection.notes, *inputs.notes),
        basis=inputs.basis,
        commit=workspace.checkout.commit,
        history_key=workspace.history_key,
    )


def _plan_id(shards: tuple[tuple[Job, ...], ...], options: Options) -> str:
    """Hash the shards, plus any -k and -m, so that `merge` rejects shards that filtered differently."""
    filters = (options.keyword, options.marker)
    return sharding.fingerprint(shards) + (f"-{_digest(filters)[:8]}" if any(filters) else "")


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:32]


def _pinned(store: Store, workspace: Workspace, options: Options, found: Discovered, count: int) -> Pin:
    """Return the pin: the planning inputs that the first shard saved in the store for all the others.

    Its name hashes only what the shards of one run share, and not the time or the machine. So a shard
    that is rerun days later finds the same pin, and two suites on one commit have one each.
    """
    identity = (
        workspace.history_key,
        count,
        sharding.fingerprint([found.selection.jobs]),
        (options.changed_since, bool(options.determine_from), options.run_all, options.audit),
    )
    name = f"{workspace.checkout.commit or 'no-commit'}/{_digest(identity)}"
    try:
        return pins.agree(store, name, lambda: snapshot(workspace, options, found, cores_of(workspace)))
    except StoreError as error:
        raise RunnerError(
            f"{error} Without the snapshot that the shards share, this shard could lose tests, so it stops. "
            "Run `plan` once and give each shard --plan FILE, or give each shard --times FILE."
        ) from error


def cores_of(workspace: Workspace) -> int:
    """The cores that each shard is assumed to have, where one machine decides that for all."""
    return workspace.config.shard_cores or workspace.config.jobs or system.usable_cores()


def _require_committed(workspace: Workspace) -> None:
    root, name = workspace.root, workspace.config.times_file
    committed = bool(git.ask(root, "ls-tree", "HEAD", "--", name))
    if committed != (root / name).exists() or (
        committed and git.ask(root, "diff", "--raw", "HEAD", "--", name)
    ):
        raise UsageError(
            f"{name} is not committed as it is, so other shards could see different times and lose tests. "
            f"Commit it, or give every shard the same file with --times {name}."
        )


def _read_times(
    workspace: Workspace, options: Options, found: Discovered, notes: list[str]
) -> tuple[Timings, str]:
    """Return the timings of the times file, and the name of their origin for messages."""
    from testrunner.history.timing_files import conversion, formats
    from testrunner.history.timing_files.module_names import ModuleNames

    path = options.times or workspace.root / workspace.config.times_file
    name = str(options.times or workspace.config.times_file)
    names = ModuleNames(found.known_modules)
    try:
        sheet = formats.read(read_bytes(path, "the times file"), name, names, workspace.history_key)
    except formats.NamesNoModules as error:
        notes.append(f"Skipped the times file: {error}")
        return Timings(), "the source"
    timings = secrets.hide_in_timings(conversion.timings_of(sheet, names), secrets.masker(workspace, options))
    # With selectors, discovery may have seen only a few of the project's modules.
    worth_warning = not (options.selectors or options.include) or (options.times and not timings.jobs)
    if worth_warning and (warning := conversion.mismatch(sheet, names, name)):
        notes.append(warning)
    if not timings.jobs:
        return timings, "the source"
    return timings, f"{name} ({sheet.table})" if sheet.table else name
