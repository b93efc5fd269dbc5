"""A host's servers outlive a run."""

from contextlib import closing

from support import environment

from testrunner.execution import questions, single_task
from testrunner.execution.host import Host
from testrunner.execution.local_executor import LocalExecutor
from testrunner.execution.recipes import Invocation
from testrunner.execution.servers.hints import PreloadHints
from testrunner.execution.tasks import Slot
from testrunner.model import Job
from testrunner.project.source_index import SourceIndex


def test_a_second_run_forks_from_the_same_server_and_sees_new_modules(project, tmp_path):
    project.write({"conftest.py": "with open('loads', 'a') as loads:\n    loads.write('x')"})

    def run(host):
        host.warm_up(Invocation())
        survey = questions.survey(host, Invocation())
        hints = PreloadHints(project.root, SourceIndex(project.root, tmp_path), tmp_path)
        executor, jobs = LocalExecutor(host, Invocation(), survey, hints), list(map(Job, survey.modules))
        executor.prepare(jobs)
        results = [single_task.run(executor, job, Slot("", (0,))) for job in jobs]
        return {case.id: case.outcome.value for result in results for case in result.cases}

    with closing(Host(project.root, 1, environment())) as host:
        project.write({"test_a.py": "def test_it(): pass"})
        assert run(host) == {"test_a.py::test_it": "passed"}
        project.write({"test_a.py": "def test_it(): assert 0", "test_b.py": "def test_it(): pass"})
        assert run(host) == {"test_a.py::test_it": "failed", "test_b.py::test_it": "passed"}
    assert (project.root / "loads").read_text() == "x"
