"""Which marks tie two modules together."""

import pytest

from testrunner.planning.linked_modules import linked_modules
from testrunner.project import parsing

OFFER = "@pytest.mark.dependency(name='made')\ndef test_it(): pass"


def linked(asking, offering=OFFER, kinds=("dependency", "order")):
    texts = {"tests/sub/test_a.py": offering, "tests/test_b.py": asking, "tests/test_c.py": ""}
    pairs = linked_modules(
        list(texts), {name: parsing.read(text.encode()) for name, text in texts.items()}, kinds
    )
    return {other for one, other in pairs if one != other}


@pytest.mark.parametrize(
    "asking",
    [
        "mark.dependency(depends=['made'], scope='package')",
        "mark.dependency(depends=['tests/sub/test_a.py::test_it'], scope='session')",
        "mark.dependency(depends=names(), scope=SCOPE)",
        "mark.dependency(**options)",
        "from pytest_dependency import depends\ndepends(request, ['made'], 'session')",
        "mark.order(before=['sub/test_a.py::test_it'])",
        "mark.order(after=f'sub/test_a.py::{name}')",
    ],
)
def test_marks_that_reach_another_module(asking):
    assert linked(asking) == {"tests/sub/test_a.py"}


@pytest.mark.parametrize(
    "asking",
    [
        "mark.dependency(depends=['made'])",
        "mark.dependency(depends=names(), scope='class')",
        "mark.dependency(depends=['unknown'], scope='session')",
        "mark.order(1); mark.order(after='test_it')",
        "mark.dependency(",
    ],
)
def test_marks_that_do_not(asking):
    assert not linked(asking)


def test_a_computed_name_may_be_the_one_that_is_needed():
    assert linked("mark.dependency(depends=['x'], scope='session')", "mark.dependency(name=NAME)")


def test_a_mark_that_no_plugin_acts_on_links_nothing():
    assert not linked("mark.dependency(depends=['made'], scope='session')", kinds=["order"])
