"""Which values count as secrets, and what masking leaves readable."""

import pytest

from testrunner.masking import Masker
from testrunner.protocol.secret_values import may_be_same

VALUE = "correct-horse"


@pytest.mark.parametrize(
    "name",
    [
        "HF_TOKEN",
        "API_KEY_PROD",
        "MYSQL_PWD",
        "PGPASSWORD",
        "npm_config__authToken",
        "AWS_ACCESS_KEY_ID",
        "KEY2",
    ],
)
def test_a_secret_name_hides_its_value(name):
    assert Masker({name: VALUE}).value(f"a {VALUE} b") == "a *** b"


@pytest.mark.parametrize(
    "name",
    [
        "PWD",
        "OLDPWD",
        "SSH_AUTH_SOCK",
        "AUTH_USER_MODEL",
        "TOKENIZERS_PARALLELISM",
        "TESTRUNNER_HISTORY_KEY",
        "MONKEY",
    ],
)
def test_a_setting_is_left_alone(name):
    assert Masker({name: VALUE}).value(VALUE) == VALUE


@pytest.mark.parametrize(
    "holder",
    [
        f"db://me:{VALUE}@host",
        "db://me:correct%2Dhorse@host",
        f"https://host/path?page=1&access_token={VALUE}&x=1",
        f"Server=db;Uid=me;Pwd={VALUE};",
        f"host=db password='{VALUE}'",
    ],
)
def test_a_secret_inside_another_value_is_found(holder):
    for masker in (Masker({"CONNECTION": holder}), Masker({}, [f"--db={holder}"]), Masker({}, [holder])):
        assert masker.value(f"{VALUE} on host") == "*** on host"


def test_options_in_pytest_addopts_count():
    assert Masker({"PYTEST_ADDOPTS": f"-x --api-key {VALUE}"}).value(VALUE) == "***"


def test_text_that_only_resembles_a_secret_stays_readable(tmp_path):
    (tmp_path / "key.json").touch()
    variables = {
        "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "key.json"),
        "SLACK_WEBHOOK": "https://hooks.example.invalid/T0a1B2c3D4",
        "SECRET_KEY": "insecure-key-for-testing",
    }
    text = f"\x1b[31m{tmp_path}/test_a.py imports torch.testing, see https://hooks.example.invalid/docs"
    assert Masker(variables).value(text) == text


def test_ids_keep_their_names_and_survive_a_second_pass():
    masker = Masker({"DB_PASSWORD": "PASSWORD", "OTHER_TOKEN": "postgres"})
    once = masker.ids(["[postgres]/test_postgres.py::test_postgres[PASSWORD-postgres]"])
    assert (
        once
        == masker.ids(once)
        == ["[postgres]/test_postgres.py::test_postgres[${DB_PASSWORD}-${OTHER_TOKEN}]"]
    )


@pytest.mark.parametrize("unknown", ["${DB_PASSWORD}", "***"])
def test_a_placeholder_of_this_or_an_earlier_release_stands_for_any_value(unknown):
    cases = ["a.py::test[postgres-1]", "a.py::test[postgres-2]", "a.py::other[postgres-1]"]
    assert [may_be_same(f"a.py::test[{unknown}-1]", case) for case in cases] == [True, False, False]
