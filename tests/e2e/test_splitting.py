"""A long module is shared between idle cores, where that is safe."""

import json

import pytest

SLOW = """
    import os, time, pytest

    @pytest.mark.parametrize("n", range(20))
    def test_it(n):
        time.sleep(0.25)
        with open("ran", "a") as ran:
            ran.write(f"{n} {os.getpid()}\\n")
"""


def shares(project):
    by_process = {}
    for line in (project.root / "ran").read_text().splitlines():
        case, pid = line.split()
        by_process.setdefault(pid, []).append(int(case))
    return list(by_process.values())


def test_each_case_runs_once_and_in_the_order_of_the_file(project):
    run = project.write({"test_slow.py": SLOW}).run("-j", 3)
    assert (run.code, len(run.outcomes)) == (0, 20)
    pieces = shares(project)
    assert len(pieces) > 1 and [n for piece in sorted(pieces) for n in piece] == list(range(20))


def test_a_times_file_shows_where_to_cut(project):
    uneven = SLOW.replace("0.25", "2 * (n > 17)")
    times = {f"test_slow.py::test_it[{n}]": 2.0 * (n > 17) for n in range(20)}
    run = project.write({"test_slow.py": uneven, "times": json.dumps(times)}).run("-j", 2, "--times", "times")
    assert (run.code, sorted(shares(project))) == (0, [list(range(19)), [19]])


def test_a_failure_says_that_its_module_was_split(project):
    run = project.write({"test_slow.py": SLOW + "        assert n < 19"}).run("-j", 3)
    assert run.code == 1 and "split" in run.stdout


@pytest.mark.parametrize("scope", ["class", "module"])
def test_a_costly_fixture_is_not_set_up_again_for_quick_cases(project, scope):
    module = f"""
        import time, pytest

        @pytest.fixture(scope={scope!r})
        def costly():
            time.sleep(1.5)

        class TestAll:
            @pytest.mark.parametrize("n", range(20))
            def test_it(self, costly, n): pass
    """
    assert len(project.write({"test_quick.py": module}).run("-j", 3).attempts) == 1


@pytest.mark.parametrize(
    "addition",
    [
        "    SEEN = []\n    def test_remembers(): SEEN.append(1)",
        "    @pytest.mark.parametrize('pid', [os.getpid()])\n    def test_unstable(pid): pass",
    ],
)
def test_a_module_with_shared_state_or_unstable_ids_stays_whole(project, addition):
    run = project.write({"test_slow.py": SLOW.replace("0.25", "0.1") + addition}).run("-j", 3)
    assert (run.code, len(run.outcomes), shares(project)) == (0, 21, [list(range(20))])
