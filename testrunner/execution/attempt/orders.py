"""Translating a task into the order for each of its processes."""

import os
import shutil
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path
from typing import Literal

from testrunner import system
from testrunner.execution.attempt import environment
from testrunner.execution.attempt.environment import Invocation
from testrunner.execution.tasks import Task
from testrunner.files import slug
from testrunner.model import Job, Settings, Survey
from testrunner.protocol.requests import Order
from testrunner.worker.plugin import temp_folders

Question = Literal["survey", "probe"]


def for_task(
    task: Task, invocation: Invocation, survey: Survey, root: Path, folder: str, scratch: Path
) -> Order:
    job, settings = task.job, task.settings
    script = settings.framework == "script"
    select = [list(ids) for ids in (job.select, job.rerun) if ids]
    shares = system.POSIX and job.splittable and task.purpose in ("first", "help")
    return Order(
        kind=settings.framework,
        folder=folder,
        modules=list(job.modules),
        targets=_targets(job, survey, root),
        survey_errors={module: survey.errors[module] for module in job.modules if module in survey.errors},
        temp_name=blake2b(ascii((job.id, job.select, task.number)).encode(), digest_size=5).hexdigest(),
        temp_note=str(scratch / temp_folders.NOTE),
        args=environment.script_arguments(settings, invocation) if script else [],
        keyword=invocation.keyword,
        marker=invocation.marker,
        select=select,
        deselect=list(job.deselect),
        piece=list(job.piece.cases) if job.piece else None,
        rest=bool(job.piece and job.piece.rest),
        whole_classes=job.whole_classes,
        only=task.only,
        expected=task.expected,
        limit=0 if task.list_only else 1 if settings.isolation == "case" else None,
        claim=claim_path(scratch, job, task.number) if shares else "",
        helps="" if task.helps is None else claim_path(scratch, job, task.helps),
        cut=task.cut,
        marked=task.marked,
        warm_spawn=system.CAN_FORK_WARM
        and settings.isolation == "fork"
        and not (invocation.trace or invocation.coverage or invocation.pytest_cov),
    )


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


def claim_path(scratch: Path, job: Job, attempt: int) -> str:
    return str(scratch / f"{slug(job.id)}.claim{attempt}")


def rank_variables(order: Order, settings: Settings, rank: int = 0) -> dict[str, str]:
    launched = settings.launch == "ranks" and not environment.under_mpi(settings)
    return {**order.env, "RANK": str(rank), "LOCAL_RANK": str(rank)} if launched else order.env


def for_ranks(order: Order, settings: Settings, folder: str) -> list[Order]:
    """One order for each process, with the folders that they expect made."""
    os.mkdir(folder)
    if temp := order.env.get("TEMP_DIR"):
        shutil.rmtree(temp, ignore_errors=True)  # an earlier start may have left its rendezvous there
        for name in ("barrier", "test_dir"):
            os.makedirs(os.path.join(temp, name))
    count = environment.launched_ranks(settings) or 1
    return [
        replace(order, folder=folder, rank=rank, ranks=count, env=rank_variables(order, settings, rank))
        for rank in range(count)
    ]
