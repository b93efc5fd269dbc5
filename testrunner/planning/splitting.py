"""The one rule for which modules may be cut, between cores and between shards alike.

Cutting a module can hide a failure, so it takes the project's word that the cases are independent.
"""

from dataclasses import dataclass

from msgspec.structs import replace

from testrunner.model import Job, Source

# With these, xdist runs all the cases of a file in one worker.
_WHOLE_FILES = ("loadfile", "each")


@dataclass(frozen=True)
class Permission:
    """What the project has told other tools about its cases."""

    workers: bool = False  # xdist's -n asks for at least one
    dist: str = "no"  # xdist's --dist
    durations: bool = False  # it has a timing file of pytest-split's

    @property
    def given(self) -> bool:
        return (self.workers or self.durations) and self.dist not in _WHOLE_FILES


def apply(job: Job, permission: Permission, source: Source) -> Job:
    """A `split` setting decides where there is one. Otherwise the permission does.

    A job that collects an ordering mark stays whole in any case. Seeing one in its text keeps shards balanced.
    """
    allowed = permission.given if job.settings.split is None else job.settings.split
    if not (allowed and job.can_be_cut) or source.ordered:
        return job
    return replace(job, splittable=True, whole_classes=permission.dist == "loadscope")
