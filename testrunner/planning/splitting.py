"""Deciding which modules may be split, both between cores and between shards.

Splitting can hide a failure, so the project must have declared that its cases are independent.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from testrunner.model import Job
from testrunner.project.source import Source

# With these, xdist runs all the cases of a file in one worker.
_WHOLE_FILES = ("loadfile", "each")


@dataclass(frozen=True)
class Permission:
    """The project's xdist and pytest-split settings, which show whether its cases may run apart."""

    workers: bool = False  # xdist's -n asks for at least one worker
    dist: str = "no"  # xdist's --dist
    durations: bool = False  # the project has a pytest-split timing file

    @property
    def given(self) -> bool:
        return (self.workers or self.durations) and self.dist not in _WHOLE_FILES

    @property
    def keeps_groups(self) -> bool:
        """Whether the cases of an `xdist_group` must share a process."""
        return self.workers and self.dist == "loadgroup"


def apply(job: Job, permission: Permission, source: Source) -> Job:
    """Mark the job as splittable if its `split` setting allows that or, without one, `permission` does.

    A module whose source has an ordering mark will run whole anyway, so it is also planned whole.
    """
    allowed = permission.given if job.settings.split is None else job.settings.split
    if not (allowed and job.can_be_cut) or source.ordered:
        return job
    return replace(job, splittable=True, whole_classes=permission.dist == "loadscope")
