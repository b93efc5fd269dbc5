"""From modules to jobs, in a fixed order: select, slice, exclude, expand variants, filter, batch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from testrunner.errors import UsageError, suggestion
from testrunner.model import Job, Omission, Platform, Selection
from testrunner.planning import rules, splitting
from testrunner.planning.linked_modules import linked_modules
from testrunner.planning.selectors import Match
from testrunner.project.config import Rule
from testrunner.project.source import Source


@dataclass(frozen=True)
class Request:
    """The flags that decide which jobs there are, with their selectors resolved."""

    include: Sequence[Match] = ()
    exclude: Sequence[Match] = ()
    first: Match | None = None
    last: Match | None = None
    jit: bool = False
    tags: Sequence[str] = ()
    exclude_tags: Sequence[str] = ()
    backends: Sequence[str] = ()
    platforms: Sequence[Platform] = ()
    ignore_win_blocklist: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)  # settings that rules override
    forced: Mapping[str, Any] = field(default_factory=dict)  # settings that override rules
    linking_marks: Sequence[str] = ()  # the marks, such as `dependency`, whose plugins are active
    permission: splitting.Permission = field(default_factory=splitting.Permission)


def select(
    modules: Sequence[str],
    unlisted: set[str],
    rules_of: Mapping[str, Sequence[Rule]],
    sources: Mapping[str, Source],
    request: Request,
) -> Selection:
    kept, omissions = _keep_modules(modules, request)
    selected, deselected = _cases_by_module(request.include), _cases_by_module(request.exclude)
    whole = {module for match in request.include if not match.case for module in match.modules}
    jobs = []
    for module in kept:
        for variant, settings in rules.variants(rules_of.get(module, ()), request.defaults, request.forced):
            if sources[module].port and not (settings.group or settings.batch or settings.distributed):
                settings = replace(settings, group=f"port {sources[module].port}")
            job = Job(
                module,
                variant,
                settings,
                unlisted=(module,) if module in unlisted else (),
                select=() if module in whole else tuple(selected[module]),
                deselect=tuple(deselected[module]),
            )
            if omission := _filtered_out(job, request):
                omissions.append(omission)
            else:
                jobs.append(job)
    jobs = _linked(
        jobs, linked_modules(list({job.module: None for job in jobs}), sources, request.linking_marks)
    )
    return Selection(
        tuple(splitting.apply(job, request.permission, sources[job.module]) for job in _batched(jobs)),
        tuple(omissions),
    )


def check_tags(asked: Iterable[str], all_rules: Sequence[Rule]) -> None:
    tables = [table for rule in all_rules for table in (rule, *(rule.variants or {}).values())]
    known = sorted({tag for table in tables for tag in table.tags or ()})
    for tag in asked:
        if tag not in known:
            fix = suggestion(tag, known) or " Tags come from the `tags` key of [[tool.testrunner.rule]]."
            raise UsageError(f"no rule has the tag {tag!r}.{fix}")


def _keep_modules(modules: Sequence[str], request: Request) -> tuple[list[str], list[Omission]]:
    kept = list(modules)
    omissions: list[Omission] = []

    def keep(wanted: set[str], step: Any, reason: str) -> None:
        omissions.extend(Omission(module, step, reason) for module in kept if module not in wanted)
        kept[:] = [module for module in kept if module in wanted]

    if request.include:
        named = {module for match in request.include for module in match.modules}
        keep(named, "select", "no selector names it")
    if request.jit:
        named = {module for module in kept if "jit" in module}
        keep(named, "select", "--jit keeps only modules with jit in their name")
    start = min(_places(kept, request.first, "--first"), default=0)
    end = max(_places(kept, request.last, "--last"), default=len(kept))
    if start > end:
        raise UsageError(f"--first {kept[start]} comes after --last {kept[end]}. Swap them.")
    before_last = set(kept[: end + 1])
    keep(set(kept[start:]), "slice", "it comes before --first")
    keep(before_last, "slice", "it comes after --last")
    dropped = {module for match in request.exclude if not match.case for module in match.modules}
    keep(set(kept) - dropped, "exclude", "--exclude names it")
    return kept, omissions


def _places(modules: Sequence[str], match: Match | None, flag: str) -> list[int]:
    named = set(match.modules if match else ())
    places = [place for place, module in enumerate(modules) if module in named]
    if match and not places:
        raise UsageError(
            f"{flag} {match.modules[0]} is not among the selected modules. Select it, or drop {flag}."
        )
    return places


def _cases_by_module(matches: Iterable[Match]) -> dict[str, list[str]]:
    cases = defaultdict(list)
    for match in matches:
        if match.case:
            cases[match.modules[0]].append(match.case)
    return cases


def _filtered_out(job: Job, request: Request) -> Omission | None:
    settings = job.settings
    if request.tags and not set(request.tags) & set(settings.tags):
        return Omission(job.key, "select", f"it lacks the tag {' or '.join(request.tags)}")
    if tags := set(request.exclude_tags) & set(settings.tags):
        return Omission(job.key, "exclude", f"it has the tag {min(tags)}")
    if request.backends and settings.backend and settings.backend not in request.backends:
        return Omission(job.key, "backend", f"--backend does not name {settings.backend}")
    blocked = set(request.platforms) & set(settings.skip_on)
    if request.ignore_win_blocklist:
        blocked.discard("windows")
    if blocked:
        return Omission(job.key, "platform", f"a rule skips it on {min(blocked)}")
    if (
        "windows" in request.platforms
        and settings.backend
        and (settings.backend, settings.init_method) != ("gloo", "file")
    ):
        return Omission(job.key, "platform", "Windows runs only gloo with the file init method")
    if "rocm" in request.platforms and settings.backend == "mpi":
        return Omission(job.key, "platform", "ROCm does not run the mpi backend")
    return None


def _linked(jobs: list[Job], pairs: Iterable[tuple[str, str]]) -> list[Job]:
    """Put each set of linked modules into one batch, along with the batches that they are already in."""
    pairs = [(one, other) for one, other in pairs if one != other]
    if not (linked := {module for pair in pairs for module in pair}):
        return jobs
    jobs_of: dict[str, list[Job]] = defaultdict(list)
    first_of: dict[str, str] = {}
    for job in jobs:
        jobs_of[job.module].append(job)
        if job.settings.batch:
            pairs.append((job.module, first_of.setdefault(job.key, job.module)))
    sets = {module: {module} for module in jobs_of}
    for one, other in pairs:
        if sets[one] is not sets[other]:
            sets[one] |= sets[other]
            sets.update(dict.fromkeys(sets[other], sets[one]))

    def joined(job: Job) -> Job:
        if linked.isdisjoint(sets[job.module]):
            return job
        members = sorted(sets[job.module])
        if [each.variant for each in jobs_of[job.module]] != [each.variant for each in jobs_of[members[0]]]:
            raise _rules_differ(members[0], job.module)
        settings = [
            each.settings for module in members for each in jobs_of[module] if each.variant == job.variant
        ]
        batch = next((each.batch for each in settings if each.batch), members[0])
        group = next((each.group for each in settings if each.group), "")
        return replace(job, settings=replace(job.settings, batch=batch, group=group, split=None))

    return list(map(joined, jobs))


def _rules_differ(one: str, other: str) -> UsageError:
    return UsageError(
        f"{one} and {other} must share a process, but their rules differ. They are in one batch, "
        "or their marks name each other's cases. Give them the same settings, or separate them."
    )


def _batched(jobs: Sequence[Job]) -> Iterator[Job]:
    members: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        members[job.key].append(job)
    for first, *others in members.values():
        if not others:
            yield first
            continue
        batch = [first, *others]
        for other in others:
            if replace(other.settings, tags=(), inputs=()) != replace(first.settings, tags=(), inputs=()):
                raise _rules_differ(first.module, other.module)
        narrowed = any(job.select for job in batch)
        yield replace(
            first,
            settings=replace(
                first.settings, inputs=tuple({i: None for job in batch for i in job.settings.inputs})
            ),
            batched=tuple(job.module for job in others),
            unlisted=tuple(module for job in batch for module in job.unlisted),
            select=tuple(name for job in batch for name in job.select or (job.module,)) if narrowed else (),
            deselect=tuple(name for job in batch for name in job.deselect),
        )
