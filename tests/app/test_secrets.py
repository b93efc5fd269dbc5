"""No secret is shown or stored, and ids that held one still name their cases."""

import gzip
import json
import re
from urllib.parse import quote

import pytest

TOKEN = "tk_9fQ2xLr7Vb4Nc8Zs1Hd6Jw3Pm5Ye0Ua"
OTHER = "tk_Gt4Kq8Bn2Xv6Rc0Mf7Ls3Dz9Wh1Ej5Oi"
PASSWORD = {"POSTGRES_PASSWORD": "postgres"}
KEEP_GOING = "--continue-through-error"
DATABASES = """
    import os, pytest

    @pytest.mark.parametrize("db", ["sqlite", "postgres", "mysql"])
    def test_db(db):
        assert db not in os.environ.get("BROKEN", "postgres")
"""
MASKED = "test_db[${POSTGRES_PASSWORD}]"
LOADS_DOTENV = """
    import os

    with open(os.path.join(os.path.dirname(__file__), ".env")) as lines:
        os.environ.update(line.strip().split("=", 1) for line in lines)
"""


def everything(project, *runs):
    """All that the runs printed, and all that any run has written."""
    folders = [project.root / ".testrunner", project.root / "out", *(run.report for run in runs)]
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    contents = [gzip.decompress(p.read_bytes()) if p.suffix == ".gz" else p.read_bytes() for p in files]
    return "".join(run.output for run in runs) + b"".join(contents).decode("latin-1")


def pieces_in(text, secret, size=7):
    return [
        piece for start in range(len(secret) - size + 1) if (piece := secret[start : start + size]) in text
    ]


def test_last_failed_finds_a_case_whose_id_holds_a_secret(project):
    project.write({"test_a.py": DATABASES})
    first = project.run(env=PASSWORD)
    assert first.by_name == {"test_db[sqlite]": "passed", MASKED: "failed", "test_db[mysql]": "passed"}
    again = project.run("--lf", env=PASSWORD)
    assert (again.code, again.by_name) == (1, {MASKED: "failed"})
    assert "postgres" not in everything(project, first, again)


@pytest.mark.parametrize(("before", "after"), [(PASSWORD, {}), ({}, PASSWORD)], ids=["unset", "set"])
def test_last_failed_finds_it_when_the_variable_has_changed(project, before, after):
    project.write({"test_a.py": DATABASES}).run(env=before)
    again = project.run("--lf", env=after)
    assert (again.code, again.by_name[MASKED if after else "test_db[postgres]"]) == (1, "failed")


@pytest.mark.parametrize("dotenv", [False, True], ids=["variable", "dotenv"])
@pytest.mark.thorough(but=1)
def test_selectors_and_quarantine_take_either_spelling(project, dotenv):
    project.write({"test_a.py": DATABASES})
    env = {} if dotenv else PASSWORD
    if dotenv:
        project.write({"conftest.py": LOADS_DOTENV, ".env": "POSTGRES_PASSWORD=postgres"})
    for case in (f"test_a.py::{MASKED}", "test_a.py::test_db[postgres]"):
        alone, without = project.run(case, env=env), project.run("--exclude", case, env=env)
        assert alone.by_name == {MASKED: "failed"}, alone.output
        assert set(without.by_name) == {"test_db[sqlite]", "test_db[mysql]"}, without.output
        assert "postgres" not in everything(project, alone, without)
        project.write({"q.txt": case})
        run = project.run("--quarantine", "q.txt", env={**env, "BROKEN": "postgres mysql"})
        assert [name for name, result in run.cases.items() if result.blocks] == ["test_a.py::test_db[mysql]"]


def test_a_written_quarantine_file_hides_only_the_flaky_cases(project):
    pytest.importorskip("pandas")
    flaky = """
        import os, pytest

        @pytest.mark.parametrize("db", ["postgres", "*", "s?lite", "sqlite"])
        def test_db(db):
            first = not os.path.exists(mark := db.encode().hex())
            open(mark, "w").close()
            assert "BROKEN" not in os.environ and (db == "sqlite" or not first)
    """
    assert project.write({"test_a.py": flaky}).run("--retries", 1, env=PASSWORD).code == 0
    assert project.run("stats", "flaky", "--write-quarantine", "q.txt").code == 0
    with (project.root / "q.txt").open("a") as lines:
        lines.write("test_a.py::test_db[***]\n")  # as earlier releases wrote it
    run = project.run("--quarantine", "q.txt", env={**PASSWORD, "BROKEN": "1"})
    assert [name for name, case in run.cases.items() if not case.quarantined] == [
        "test_a.py::test_db[sqlite]"
    ]
    assert "q.txt has *** in test_a.py::test_db[***]" in run.stderr


def test_pieces_timings_and_merge_work_and_depend_on_no_secrets_value(project):
    tokens = """
        import os, pytest

        @pytest.mark.parametrize("token", [os.environ["A_TOKEN"], os.environ["B_TOKEN"]])
        def test_login(token): pass
    """
    cases = {"test_login[${A_TOKEN}]": 50, "test_login[${B_TOKEN}]": 50}
    times = {"version": 1, "job_times": {"test_a.py": 100}, "jobs": {"test_a.py": {"cases": cases}}}
    rule = '[[tool.testrunner.rule]]\nmatch = ["test_a.py"]\nsplit = true\n'
    project.write({"test_a.py": tokens, "times.json": json.dumps(times), "pyproject.toml": rule})
    # The tokens are renewed between the shards, so any digest of their values would differ.
    shards = [
        project.run("--times", "times.json", "--shard", index, 2, env={"A_TOKEN": a, "B_TOKEN": b})
        for index, (a, b) in enumerate([(TOKEN, OTHER), (TOKEN[::-1], OTHER[::-1])], 1)
    ]
    assert sorted(name for shard in shards for name in shard.by_name) == list(cases)
    assert [len(shard.cases) for shard in shards] == [1, 1]
    assert len({result.digest for shard in shards for result in shard.record.results}) == 1
    merged = project.run("merge", *(shard.report for shard in shards))
    assert merged.code == 0, merged.output
    exported = project.run("--export-past-test-times", "out/times.json")
    assert json.loads((project.root / "out/times.json").read_text())["jobs"]["test_a.py"][
        "cases"
    ].keys() == set(cases)
    assert TOKEN not in everything(project, *shards, merged, exported)


def test_imported_ids_lose_their_secrets(project):
    project.write({"test_a.py": DATABASES, "t.json": json.dumps({f"test_a.py::test_db[{TOKEN}]": 1})})
    run = project.run("stats", "import", "t.json", env={"API_TOKEN": TOKEN})
    stored = everything(project, run)
    assert "test_db[${API_TOKEN}]" in stored and TOKEN not in stored


def test_arguments_are_masked_and_the_rerun_command_still_works(project):
    conftest = """
        def pytest_addoption(parser):
            parser.addoption("--api-token")
            parser.addoption("--db-password")

        def pytest_generate_tests(metafunc):
            metafunc.parametrize("password", [metafunc.config.getoption("db_password") or "none"])
    """
    test = """
        import os

        def test_it(password, pytestconfig):
            assert pytestconfig.getoption("api_token") != os.environ["API_TOKEN"], password
    """
    project.write({"conftest.py": conftest, "test_a.py": test})
    run = project.run("--", f"--api-token={TOKEN}", "--db-password", OTHER, env={"API_TOKEN": TOKEN})
    assert run.by_name == {"test_it[${db_password}]": "failed"}
    command = re.findall(r"Rerun (.*)", run.stdout)[0]
    assert command.endswith("""-- --api-token="$API_TOKEN" --db-password '***'""")
    assert project.shell(command, API_TOKEN=TOKEN).stdout.splitlines()[-1].endswith("] 1 failed")
    refused = project.run("--", f"--unknown-token={OTHER}")
    assert "--unknown-token" in refused.stderr and OTHER not in refused.stderr
    stored = everything(project, run, refused)
    assert pieces_in(stored, TOKEN) + pieces_in(stored, OTHER) == []


def test_rules_are_masked_in_records_plans_listings_and_traces(project):
    def configure(token, other):
        rules = f"""
            [[tool.testrunner.rule]]
            match = ["test_a.py"]
            args = ["-o", "cache_dir=.cache", "--api-token", "{other}"]
            setup = ["echo --password {other[::-1]}"]
            variants.remote.env = {{SERVICE_KEY = "{token}", LEVEL = "plain-setting"}}
        """
        project.write({"pyproject.toml": rules})

    def trace_ids():
        return set(re.findall(r"test_a.py@remote [0-9a-f]{8}", everything(project)))

    conftest = "def pytest_addoption(parser): parser.addoption('--api-token')"
    test = "import os\ndef test_it(): assert os.environ['SERVICE_KEY'].startswith('tk_')"
    configure(TOKEN, OTHER)
    project.write({"conftest.py": conftest, "test_a.py": test, ".gitignore": "out\n.cache"}).commit()
    runs = [
        project.run("plan", "--shards", 1, "-o", "out/plan.json"),
        project.run("plan", "--shards", 1, "--dry-run", "--json"),
        project.run("--dry-run", "-v"),
        project.run("--plan", "out/plan.json", "--shard", 1, 1, "--record"),
    ]
    assert [run.code for run in runs] == [0, 0, 0, 0], runs[-1].output
    assert runs[-1].record.results[0].job.settings.env == {"SERVICE_KEY": "***", "LEVEL": "plain-setting"}
    stored, before = everything(project, *runs), trace_ids()
    assert [piece for secret in (TOKEN, OTHER, OTHER[::-1]) for piece in pieces_in(stored, secret)] == []
    configure(OTHER, TOKEN)
    assert project.run("--record").code == 0
    assert len(before) == 1 and trace_ids() == before


def test_a_secret_that_is_also_a_name_leaves_the_record_usable(project):
    rule = '[[tool.testrunner.rule]]\nmatch = ["postgres/*"]\nframework = "script"\n'
    script = "import unittest\nclass T(unittest.TestCase):\n def test_postgres(self): pass\nunittest.main()"
    project.write({"pyproject.toml": rule, "postgres/test_a.py": script})
    run = project.run("--shard", 1, 1, env={**PASSWORD, "OTHER_PASSWORD": "script"})
    assert run.outcomes == {"postgres/test_a.py::T::test_postgres": "passed"}
    assert (run.report / run.attempts[0].logs[0]).exists()
    assert project.run("merge", run.report).code == 0


def test_secrets_that_tests_load_are_masked_even_after_a_crash(project, isolation):
    test = """
        import os, pathlib

        def test_fails():
            assert not os.environ["API_TOKEN"]

        def test_crashes():
            os.environ["LATE_TOKEN"] = pathlib.Path("late.txt").read_text()
            print("tokens:", os.environ["API_TOKEN"], os.environ["LATE_TOKEN"], flush=True)
            os.abort()

        def test_stand_in(monkeypatch):
            monkeypatch.setenv("FAKE_TOKEN", "testing")
            raise ValueError("testing is an ordinary word")
    """
    project.write(
        {"conftest.py": LOADS_DOTENV, ".env": f"API_TOKEN={TOKEN}", "late.txt": OTHER, "test_a.py": test}
    )
    run = project.run(*isolation, KEEP_GOING)
    assert "tokens: *** ***" in run.cases["test_a.py::test_crashes"].output
    assert run.cases["test_a.py::test_stand_in"].reason == "ValueError: testing is an ordinary word"
    project.write({"conftest.py": LOADS_DOTENV + "    raise ValueError(os.environ['API_TOKEN'])"})
    broken = [project.run(*isolation), project.run("plan", "--shards", 1, *isolation)]
    assert all("ValueError: ***" in each.output for each in broken)
    stored = everything(project, run, *broken)
    assert pieces_in(stored, TOKEN) + pieces_in(stored, OTHER) == []


def test_secrets_are_masked_however_they_are_spelled_or_cut(project):
    test = r"""
        import json, os, subprocess, sys, urllib.parse, pytest

        TOKEN, ODD, WORDS = os.environ["API_KEY_PROD"], os.environ["MYSQL_PWD"], os.environ["MY_PASSPHRASE"]

        def test_colors(): print(TOKEN[:5], *TOKEN[5:], sep="\x1b[1;31m"); assert 0
        def test_quoted(): print(urllib.parse.quote_plus(ODD), json.dumps(ODD), ODD.encode()); assert 0
        def test_url(): assert os.environ["DATABASE_URL"] == ""
        def test_long_reason(): raise ValueError("x" * 270 + TOKEN)
        def test_leftover(): subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)", WORDS * 9])

        @pytest.mark.parametrize("secret", [TOKEN, WORDS])
        class TestCuts:
            def test_tail(self, secret): assert secret * 2 + "a" == secret * 2 + "b"
            def test_head(self, secret): assert "a" + secret * 2 == "b" + secret * 2
            def test_clipped(self, secret): print("x" * 15_990, secret, "x" * 40_000, secret, "x" * 15_990); 1 / 0
    """
    odd, words = 'p@ss wörd/"+&\\x', "purple-walrus-juggles-seven-kumquats"
    env = {"API_KEY_PROD": TOKEN, "MYSQL_PWD": odd, "MY_PASSPHRASE": words, "CI": None}
    run = project.write({"test_a.py": test}).run(env={**env, "DATABASE_URL": f"db://me:{OTHER}@host/name"})
    assert list(run.outcomes.values()).count("failed") == 10
    assert "*** \"***\" b'***'" in run.cases["test_a.py::test_quoted"].output
    assert "identical leading characters" in run.stdout and "characters left out" in run.stdout
    assert run.attempts[0].leftovers
    stored = re.sub(r"(\x1b|\\u001b)\[[0-9;]*m", "", everything(project, run))
    assert [
        piece for secret in (TOKEN, OTHER, words, quote(odd)) for piece in pieces_in(stored, secret)
    ] == []


SOURCES = {
    "addopts": ({"pytest.ini": f"[pytest]\naddopts = --api-token={TOKEN}"}, [], {}),
    "dotenv": ({".env": f"# for the API\nexport API_TOKEN = '{TOKEN}'\n"}, [], {}),
    "header": ({}, ["--", "--api-token", f"Authorization: Bearer {TOKEN}"], {}),
    "plural": ({}, [], {"API_KEYS": TOKEN}),
    "header variable": ({}, [], {"AUTH_HEADER": f"Bearer {TOKEN}"}),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_secret_from_anywhere_leaves_no_trace(project, source):
    files, arguments, variables = SOURCES[source]
    test = f"""
        import pytest
        @pytest.mark.parametrize("token", ["{TOKEN[::-1]}"[::-1]])
        def test_it(token): assert not token
    """
    option = "def pytest_addoption(parser): parser.addoption('--api-token')"
    run = project.write({**files, "conftest.py": option, "test_a.py": test}).run(*arguments, env=variables)
    assert run.code == 1 and not pieces_in(everything(project, run), TOKEN)


def test_a_secret_in_another_tools_timing_file_is_not_stored(project):
    test = "import os, pytest\n@pytest.mark.parametrize('t', [os.environ['API_TOKEN'], 'x'])\ndef test_it(t): pass"
    times = {f"test_a.py::test_it[{name}]": 60 for name in (TOKEN, "x")}
    project.write({"test_a.py": test, "times.json": json.dumps(times)})
    runs = [project.run("--shard", n, 2, "--times", "times.json", env={"API_TOKEN": TOKEN}) for n in (1, 2)]
    assert [len(run.outcomes) for run in runs] == [1, 1] and not pieces_in(everything(project, *runs), TOKEN)


def test_an_unknown_flag_is_named_without_its_value(project):
    run = project.run(f"--api-token={TOKEN}")
    assert run.code == 2 and "--api-token" in run.stderr and TOKEN not in run.output
