"""Growing one interpreter's tree of servers in the background, while the jobs that have what they need go ahead."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import takewhile

from testrunner.execution.servers.interpreter import Interpreter, Server
from testrunner.execution.servers.tree import (
    HEAVY,
    USUAL_PYTEST,
    Branch,
    Demand,
    Needs,
    PendingJob,
    Work,
    plan,
    with_unusual_libraries,
)
from testrunner.protocol.imports import lineage, package_of
from testrunner.protocol.requests import Extension, Loaded, Preload

_MOST_SERVERS = 100
_MOST_HAZARDS = 30
_SLOW_START = 0.3  # seconds until a job has collected; an empty module takes a tenth of that
_MOST_PACKAGE_HAZARDS = 3  # after this many unsafe imports from one package, the rest of it is not tried


class Preloader:
    def __init__(
        self,
        interpreter: Interpreter,
        pytest_args: list[str] | None,
        timeout: float,
        remark: Callable[[str], None],
    ) -> None:
        """With `pytest_args`, pytest starts at once: the survey is waiting for it."""
        self.interpreter = interpreter
        self._args = pytest_args or []
        self._remark = remark
        self._root = Branch(None, before_pytest=pytest_args is not None, servers=[interpreter.servers[0]])
        self._demand = Demand(timeout=timeout)
        self._start = [Work(self._root, USUAL_PYTEST)] if pytest_args is not None else []
        self._unusual: set[str] = set()
        self._stale: set[str] = set()  # the steps of a kept server that a later one has found outdated
        self._queue: list[Work] = []
        self._working = False
        self._hazards: Counter[str] = Counter()  # by package
        self._imported: Counter[str] = Counter()  # library -> how many finished jobs imported it late
        self._finished = 0
        self._changed = threading.Condition()
        with self._changed:
            self._replan()

    def expect(self, demand: Demand) -> None:
        with self._changed:
            self._demand = demand
            self._unusual = with_unusual_libraries(demand.jobs)
            self._replan()

    def forget_libraries(self) -> None:
        """Go back to the server in which pytest has just started."""
        with self._changed:
            self._demand = Demand(timeout=self._demand.timeout)
            if (old := self._root.children.get(USUAL_PYTEST)) and old.servers:
                new = self._root.add_child(USUAL_PYTEST, old.servers[0])
                new.hear((), Loaded(conftests=[*old.conftests], early_hook=old.early_hook))
            self._replan()

    def _replan(self) -> None:
        is_spent = len(self.interpreter.servers) > _MOST_SERVERS or self._hazards.total() > _MOST_HAZARDS
        stopped = is_spent or self.interpreter.abandoned or self._stale
        self._queue = [] if stopped else self._start or list(plan(self._root, self._demand.jobs))
        if self._queue and not self._working:
            self._working = True
            threading.Thread(target=self._work, daemon=True).start()
        self._changed.notify_all()

    def _work(self) -> None:
        try:
            while work := self._next_work():
                request = self._request(work)
                answer = self.interpreter.extend(
                    work.branch.server_for(work.child), request, self._demand.timeout
                )
                with self._changed:
                    if answer is None:  # the jobs will find the server dead, and have it replaced
                        self.interpreter.abandoned = True
                    else:
                        self._hear(work, *answer)
                    self._start = []
                    self._replan()
        except BaseException as error:
            self.interpreter.abandoned = True
            with self._changed:
                self._replan()
            if not isinstance(error, OSError):  # the jobs meet the same shortage, and the run names it
                raise

    def _next_work(self) -> Work | None:
        with self._changed:
            self._working = bool(self._queue)
            return self._queue[0] if self._queue else None

    def _request(self, work: Work) -> Extension:
        demand, branch = self._demand, work.branch
        # These get a server of their own first, or each further refusal would cost their import again.
        safe = list(takewhile(branch.safe.__contains__, work.libraries))
        request = Extension(
            "libraries" if work.libraries else "project",
            safe or list(work.libraries),
            doubtful=sorted(demand.doubtful.intersection(work.libraries)),
            questions=list(work.questions),
            varying=sorted(demand.varying),
            assume={} if branch.before_pytest else demand.assume,
            before_pytest=branch.before_pytest,
        )
        if child := work.child:
            request = replace(request, kind=child.kind, steps=[child.name], home=child.home, args=self._args)
        return request

    def _hear(self, work: Work, loaded: Loaded, server: Server | None) -> None:
        branch = work.branch
        if server is None:
            self._hear_refusal(work, loaded)
        elif work.child:
            branch.add_child(work.child, server).hear(work.questions, loaded)
        else:
            branch.servers.append(server)
            branch.hear(work.questions, loaded)

    def _hear_refusal(self, work: Work, loaded: Loaded) -> None:
        branch = work.branch
        if self._demand.is_guess and work.libraries and not loaded.expected:
            # The survey may show that the slots should import this library.
            self._demand = Demand(timeout=self._demand.timeout, is_guess=True)
        is_library = loaded.stale.startswith("libraries ")
        if work.child and is_library and branch.remake_without(work.child, loaded.stale):
            return
        if loaded.stale in self._root.servers[0].labels:
            self._stale.add(loaded.stale)
            self._remark(f"the kept server is not used: {loaded.hazard}")
            return
        step = work.child or Preload("libraries", (*work.libraries, "")[loaded.done])
        self._hazards[package_of(step.name)] += not loaded.expected
        if work.child:
            branch.children[step] = Branch(step, problem=loaded.hazard)
        else:
            is_hopeless = self._hazards[package_of(step.name)] >= _MOST_PACKAGE_HAZARDS
            branch.refused.update(
                s
                for s in work.libraries
                if step.name in (s, *lineage(s)) or (is_hopeless and package_of(s) == package_of(step.name))
            )
            branch.safe.update(work.libraries[: loaded.done])
            branch.asked.update(work.questions)
        branch.rescued.update(dict.fromkeys(loaded.instead))
        if not loaded.expected and not self.interpreter.abandoned:
            self._remark(f"not preloaded: {loaded.hazard}")

    def would_wait(self, key: str) -> bool:
        """Whether the job would wait for imports beyond those that most jobs wait for."""
        with self._changed:
            awaited = [work for work in self._queue if key in work.waiting]
            if awaited and all(work.for_most for work in awaited):  # what comes after is not planned yet
                return key in self._unusual
            return bool(awaited)

    def server_for(
        self,
        key: str,
        needs: Needs | None,
        env: Mapping[str, str],
        avoid: Collection[str],
        *,
        bare: bool = False,
    ) -> tuple[Branch, Server, str] | None:
        """Wait for the server that has imported most for the job, without the steps in `avoid`.

        Also returns its branch, and the reason if a better one was ruled out. The survey has no `needs`.
        Returns None if even the first server has imported too much, as a kept one may have.
        """
        with self._changed:
            self._changed.wait_for(
                lambda: not any(work in self._start or key in work.waiting for work in self._queue)
            )
            if not self._root.servers[0].labels.isdisjoint([*avoid, *self._stale]):
                return None
            self._demand.jobs.pop(key, None)
            way = self._root.way_of(needs)
            note = way[-1].problem if way[-1].step and way[-1].step.kind != "project" else ""
            for branch in reversed(way):
                for server in reversed(branch.servers[:1] if bare else branch.servers):
                    if name := server.clashing_variable(env):
                        note = f"a conftest or plugin reads {name}, which differs between jobs"
                    elif server.labels.isdisjoint(avoid):
                        return branch, server, note
        raise AssertionError("the first server has no conftest, and none of those steps")

    def await_library(self, name: str) -> None:
        """Wait while the server for a question may be about to import this library."""

        def is_coming() -> bool:
            branch, work = self._root.way_of(None)[-1], self._queue[0] if self._queue else None
            if not work or work.child or work.branch is not branch:
                return work in self._start
            return name in work.libraries or not work.libraries

        with self._changed:
            self._changed.wait_for(lambda: not is_coming())

    def learn(self, branch: Branch, needs: Needs, imports: Mapping[str, int], seconds: float) -> None:
        """Record which libraries a finished job imported late, and how long it took to collect.

        Importing once in a server pays when some of the jobs to come would each have done it.
        """
        with self._changed:
            self._finished += 1
            self._imported.update(list(imports))
            common = [name for name in imports if self._imported[name] > 1 and name not in branch.extra]
            step = branch.next_step(needs) if seconds > _SLOW_START else None
            if len(self._demand.jobs) > 2 and (common or (step and step not in branch.slow)):
                for name in common:
                    branch.extra[name] = imports[name] >= HEAVY and 2 * self._imported[name] >= self._finished
                branch.slow.update([step] if step else ())
                self._replan()

    def foresee(self, key: str, imports: Mapping[str, int]) -> None:
        """Preload `imports` for this job, even though no other job here is known to need them."""
        with self._changed:
            job = self._demand.jobs.get(key)
            if job and imports.keys() - job.late.keys():
                self._demand.jobs[key] = PendingJob(job.needs, 2, {**job.late, **imports})
                self._replan()
