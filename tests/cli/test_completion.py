import shutil
import subprocess

import pytest
from support import environment

from testrunner import cli


@pytest.fixture
def suite(project):
    names = [
        "tests/test_nn.py",
        "tests/deep/test_c10d.py",
        "tests/helper.py",
        "env/lib/test_no.py",
        "env/pyvenv.cfg",
    ]
    return project.write(dict.fromkeys([*names, "tests/test_$(touch pwned) x.py"], ""))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--cont", ["--continue-through-error"]),
        ("--isolation ", ["case", "fork", "spawn"]),
        ("--backend gloo n", ["nccl"]),
        ("st", ["stats"]),
        ("stats ", ["flaky", "import", "slowest", "trend"]),
        ("stats flaky --w", ["--write-quarantine"]),
        ("stats import --l", ["--limit"]),
        ("plan --ta", ["--tag", "--target-duration"]),
        ("merge --j", ["--junit-xml"]),
        ("completion z", ["zsh"]),
        ("test_n", ["test_nn"]),
        ("why test_c", ["test_c10d"]),
        ("-v -x test_nn tests/d", ["tests/deep/"]),
        ("--shard 1 2 tests/deep/", ["tests/deep/test_c10d.py"]),
        ("--shard 1 t", []),
        ("--times t", []),
        ("-- --cont", []),
    ],
)
def test_candidates(suite, monkeypatch, capsys, line, expected):
    monkeypatch.chdir(suite.root)
    assert cli.main(["completion", "--candidates", *line.split(" ")]) == 0
    assert capsys.readouterr().out.splitlines() == expected


ASKING = {
    "bash": 'eval "$(testrunner completion bash)"; COMP_WORDS=(testrunner -v test_); COMP_CWORD=2; '
    """_testrunner; eval "printf '%s\\n' ${COMPREPLY[*]}" """,
    "zsh": "compdef() { }; compadd() { shift ${@[(i)--]}; print -rl -- $@ }; "
    'eval "$(testrunner completion zsh)"; words=(testrunner -v test_); CURRENT=3; _testrunner',
    "fish": "testrunner completion fish | source; complete -C 'testrunner -v test_'",
}


@pytest.mark.parametrize("shell", ASKING)
def test_each_shell_completes_module_names_and_runs_none(suite, shell, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"no {shell} on PATH")
    env = environment(HOME=str(tmp_path))
    done = subprocess.run(
        [shell, "-c", ASKING[shell]], cwd=suite.root, env=env, capture_output=True, text=True
    )
    assert sorted(filter(None, done.stdout.splitlines())) == ["test_$(touch pwned) x", "test_c10d", "test_nn"]
    assert not (suite.root / "pwned").exists()
