"""Growing a chain in the background, batch by batch, while the jobs that have what they need go ahead."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

from testrunner.execution.batches import Batch
from testrunner.execution.servers import Chain
from testrunner.worker.protocol import Extension


class Preloader:
    def __init__(self, chain: Chain, template: Extension, batches: Sequence[Batch], timeout: float) -> None:
        """`template` is the request without its steps."""
        self._chain = chain
        self._template = template
        self._timeout = timeout
        self._queue: deque[Batch] = deque()  # the first is being imported
        self._pending: dict[str, list[Batch]] = defaultdict(list)  # by the module that waits
        self._asked: set[str] = set()
        self._first = batches[0]
        self._waiters = 0
        self._changed = threading.Condition()
        self.add(batches)

    def add(self, batches: Iterable[Batch]) -> None:
        with self._changed:
            idle = not self._queue
            for batch in batches:
                if not self._asked.issuperset(batch.steps):
                    self._asked.update(batch.steps)
                    self._queue.append(batch)
                    for module in batch.users:
                        self._pending[module].append(batch)
            if idle and self._queue:
                threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while True:
            batch = self._queue[0]
            only_libraries = batch.lazy or self._template.libraries_only
            request = replace(
                self._template, steps=list(batch.steps), lazy=batch.lazy, libraries_only=only_libraries
            )
            try:
                if self._chain.ready(self._timeout):
                    self._chain.extend(request, self._timeout)
            finally:
                with self._changed:
                    self._drop(batch)
                    self._changed.notify_all()
                    idle = not self._queue
            if idle:
                return

    def _drop(self, batch: Batch) -> None:
        self._queue.remove(batch)
        for module in batch.users:
            self._pending[module].remove(batch)

    def would_wait(self, modules: Iterable[str]) -> bool:
        """Whether these need more than what every job waits for."""
        with self._changed:
            return any(batch is not self._first for module in modules for batch in self._pending[module])

    def wait(self, modules: Sequence[str]) -> None:
        """The first job to wait lends its core to the server. A later one imports what it alone needs itself."""
        with self._changed:
            self._changed.wait_for(lambda: not self._queue or self._queue[0] is not self._first)
            if self._waiters:
                for batch in [batch for module in modules for batch in self._pending[module]]:
                    if len(batch.users) == 1 and batch is not self._queue[0]:
                        self._drop(batch)
            self._waiters += 1
            self._changed.wait_for(lambda: not any(self._pending[module] for module in modules))
            self._waiters -= 1
