"""Modules that use one fixed port pass together, as they do in one pytest process."""

import json
import socket

SERVER = """
    import os, socket, time, pytest

    @pytest.fixture(scope="session")
    def server():
        with socket.create_server(("127.0.0.1", int(os.environ["PORT"]))) as listener:
            yield listener

    @pytest.mark.parametrize("n", range(3))
    def test_it(server, n): time.sleep(0.3)
"""


def test_jobs_take_turns_at_a_port(project, isolation):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    project.write({f"test_{n}.py": SERVER for n in range(3)})
    run = project.run("-j", 3, "-v", *isolation, env={"PORT": str(port)})
    assert (run.code, len(run.outcomes)) == (0, 9), run.output
    assert f"waits for port {port}" in run.stdout


def test_modules_whose_ranks_meet_at_a_fixed_port_share_a_group(project):
    project.write(
        {
            "test_a.py": "def test_it(): os.environ['MASTER_PORT'] = '29500'",
            "test_b.py": "def test_it(): init_process_group(init_method='tcp://localhost:29500')",
            "test_c.py": "def test_it(): os.environ['MASTER_PORT'] = str(free_port())",
        }
    )
    jobs = json.loads(project.run("--dry-run", "--json").stdout)["jobs"]
    groups = {job["module"]: job["settings"].get("group", "") for job in jobs}
    assert groups == {"test_a.py": "port 29500", "test_b.py": "port 29500", "test_c.py": ""}
