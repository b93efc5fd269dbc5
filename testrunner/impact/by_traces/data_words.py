"""Which jobs have read a data file that spells a name, as a template or a configuration names code."""

import re
from functools import cached_property

from testrunner.impact.by_traces.program import union
from testrunner.impact.traces.stored_form import Recording
from testrunner.project.file_tree import Tree
from testrunner.protocol.observations import READ

_LARGEST = 2**20  # a larger file is a data set


class DataWords:
    def __init__(self, tree: Tree, recording: Recording) -> None:
        self._tree, self._recording = tree, recording

    def readers(self, *names: str) -> int:
        """The jobs that read a file which has all these words."""
        words = [name.encode(errors="replace") for name in names]
        return union(
            jobs
            for text, jobs in self._files
            if all(word in text and re.search(rb"\b%b\b" % re.escape(word), text) for word in words)
        )

    @cached_property
    def _files(self) -> list[tuple[bytes, int]]:
        """Only tracked files count, since other shards may not have the rest."""
        tree, files = self._tree, []
        for access, (_, jobs) in self._recording.touched.items():
            how, _, path = access.partition(":")
            if how == READ and path in tree.tracked and not path.endswith(".py"):
                file = tree.top / path
                if file.is_file() and file.stat().st_size < _LARGEST:
                    files.append((tree.read(path), int(jobs, 16)))
        return files
