"""Translating a task into the order that its processes get."""

import os
from collections.abc import Iterator
from hashlib import blake2b
from pathlib import Path

from testrunner import system
from testrunner.execution import recipes
from testrunner.execution.recipes import Invocation
from testrunner.execution.scratch import Scratch
from testrunner.execution.servers.tree import Needs
from testrunner.execution.tasks import Task
from testrunner.model import Job
from testrunner.protocol.case_filters import (
    After,
    CaseFilter,
    Deselect,
    First,
    InPiece,
    Remaining,
    Select,
    Share,
    Shuffle,
)
from testrunner.protocol.journal import Survey
from testrunner.protocol.requests import Order


def for_task(
    task: Task,
    invocation: Invocation,
    survey: Survey,
    needs: Needs,
    root: Path,
    scratch: Scratch,
    folder: str,
) -> Order:
    job, settings = task.job, task.settings
    return Order(
        kind=settings.framework,
        folder=folder,
        modules=list(job.modules),
        cases=list(_case_filters(task, scratch)),
        args=recipes.script_arguments(settings, invocation),
        keyword=invocation.keyword,
        marker=invocation.marker,
        targets=_targets(job, survey, root),
        survey_errors={module: survey.errors[module] for module in job.modules if module in survey.errors},
        first_imports=[step.dotted_name for step in needs.prefix],
        own_modules=list(needs.own_modules),
        temp_name=blake2b(ascii((job.id, job.select, task.number)).encode(), digest_size=5).hexdigest(),
        marked=task.marked,
        seed=job.seeds.of_attempt(task.number).random if job.seeds else None,
        plugin_seed=job.seeds.plugin if job.seeds else None,
        notes_generators=invocation.notes_generators,
        warm_spawn=system.CAN_FORK_WARM and settings.isolation == "fork" and not invocation.observes,
        artifacts=str(scratch.artifacts_of(job)),
    )


def _case_filters(task: Task, scratch: Scratch) -> Iterator[CaseFilter]:
    job = task.job
    if job.seeds and job.seeds.shuffle is not None:
        yield Shuffle(job.seeds.shuffle)
    yield from (Select(list(ids)) for ids in (job.select, job.rerun) if ids)
    if job.after:
        yield After(job.after)
    if job.deselect:
        yield Deselect(list(job.deselect))
    if job.piece:
        yield InPiece(list(job.piece.cases), job.piece.rest, job.whole_classes)
    if task.only is not None:
        yield Remaining(task.only, task.expected)
    if task.list_only or task.settings.isolation == "case":
        yield First(0 if task.list_only else 1)
    if task.offers_cases:
        helps = "" if task.helps is None else scratch.claim_of(job, task.helps)
        yield Share(scratch.claim_of(job, task.number), job.whole_classes, helps, task.cut)


def _targets(job: Job, survey: Survey, root: Path) -> list[str]:
    paths = [Path(os.path.normpath(root / module)) for module in job.modules]
    if job.unlisted:  # pytest drops a file from its arguments when they also hold a folder above it
        return list(map(str, paths))
    # pytest would import the package of another module, and then fail to find its hidden folder.
    return [
        target
        for target in survey.targets
        if target not in survey.packages
        or any(path.is_relative_to(survey.packages[target]) for path in paths)
    ]
