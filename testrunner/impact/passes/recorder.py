"""Recording passes. Stricter than for CI, since the files may be edited at any moment of the run."""

from collections.abc import Collection, Iterator, Sequence

from typing_extensions import override

from testrunner.impact.by_imports.graph import Graph
from testrunner.impact.passes.settled import settled_state, was_touched
from testrunner.impact.passes.surroundings import ALL_LIBRARIES
from testrunner.impact.traces.recorder import TraceRecorder
from testrunner.impact.traces.stored_form import Recording, Traces
from testrunner.project.local_tree import LocalTree
from testrunner.protocol.observations import STARTED


class PassRecorder(TraceRecorder):
    """Its tree is the snapshot from before the run. An input that has been touched since then never matches."""

    def __init__(self, tree: LocalTree, graph: Graph, outputs: Collection[str]) -> None:
        super().__init__(tree, graph, outputs, tree.taken)
        self._snapshot = tree

    @override
    def _inputs(self, accesses: set[tuple[str, str]], written: set[tuple[str, bool]]) -> Iterator[str]:
        """What a test has left in the checkout is an input too, since the user may edit it."""
        return (f"{how}:{path}" for how, path in accesses if how != STARTED and not self._is_temporary(path))

    def _is_temporary(self, path: str) -> bool:
        """Whether it is a module outside the repository that a test has written for itself."""
        is_outside = path.startswith("../") and self._changed_meanwhile(path)
        return is_outside and ("/pytest-of-" in path or not self._snapshot.presence(path))

    @override
    def _state(self, key: str) -> str:
        return settled_state(self._snapshot, key, self._outputs, self.written)

    @override
    def _changed_meanwhile(self, path: str) -> bool:
        return was_touched(self._snapshot, path, self.written)

    @override
    def _library_names(self, head: Recording, known: Sequence[Traces]) -> tuple[str, str]:
        return ALL_LIBRARIES, ""
