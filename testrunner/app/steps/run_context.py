"""What the later steps of one run have in common."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from testrunner.app.options import Options
from testrunner.app.steps.discovery import Discovered
from testrunner.app.steps.rerun_command import rerun_command
from testrunner.app.steps.startup import Startup
from testrunner.app.workspace import Workspace
from testrunner.masking import Masker
from testrunner.project.file_tree import Tree
from testrunner.project.source_index import SourceIndex
from testrunner.record import RerunCommand

if TYPE_CHECKING:
    from concurrent.futures import Future

    from testrunner.app.steps.passes import Passes
    from testrunner.impact.by_imports.graph import Graph


@dataclass(frozen=True)
class RunContext:
    workspace: Workspace
    options: Options
    started: Startup
    found: Discovered
    masker: Masker
    passes: "Passes | None"
    shard: tuple[int, int] | None
    unix_time: float  # at which the run began
    began: float  # the same on the monotonic clock
    early_graph: "Future[Graph] | None"  # --record asks for it before pytest starts

    @cached_property
    def graph(self) -> "Future[Graph] | None":
        """The import graph, if the jobs leave traces. Asking for it starts the work."""
        return self.early_graph or (
            import_graph(self.passes.tree, self.found.sources) if self.passes else None
        )

    @cached_property
    def id(self) -> str:
        return f"{datetime.fromtimestamp(self.unix_time, UTC):%Y%m%dT%H%M%S.%f}-{os.urandom(3).hex()}"

    @property
    def pytests_junit(self) -> Path | None:
        """The JUnit file that the controller writes."""
        path = self.found.local.survey.junit
        return Path(path) if path and not self.options.controller else None

    @property
    def junit(self) -> Path | None:
        """The further one that we write."""
        given = self.options.junit_xml
        return None if given and given.absolute() == self.pytests_junit else given

    def rerun_command(self) -> RerunCommand:
        """It is made anew each time, since the masker learns further secrets as the tests run."""
        return rerun_command(self.workspace.root, self.options, self.found.local.survey, self.masker)


def import_graph(tree: Tree, sources: SourceIndex) -> "Future[Graph]":
    """Build it in a thread, while the runner waits for other processes."""
    from concurrent.futures import ThreadPoolExecutor

    from testrunner.impact.by_imports.graph import Graph

    return ThreadPoolExecutor(1).submit(lambda: Graph(sources.references(tree)))
