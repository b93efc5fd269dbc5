from collections import Counter

import pytest

pytest.register_assert_rewrite("support")

from support import Project  # noqa: E402
from warm import WarmProject  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the tests that are marked thorough")


def pytest_collection_modifyitems(config, items):
    """`thorough(but=N)` leaves a test's first N parameters in the usual run."""
    seen, usual = Counter(), []
    for item in items:
        seen[function := item.nodeid.partition("[")[0]] += 1
        if all(seen[function] <= mark.kwargs.get("but", 0) for mark in item.iter_markers("thorough")):
            usual.append(item)
    if not config.getoption("thorough"):
        config.hook.pytest_deselected(items=list(set(items) - set(usual)))
        items[:] = usual


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project").write({"pyproject.toml": "[tool.pytest.ini_options]\n"})


@pytest.fixture
def warm(tmp_path):
    yield (project := WarmProject(tmp_path))
    project.end_servers()


@pytest.fixture(params=["fork", pytest.param("spawn", marks=pytest.mark.thorough)])
def isolation(request):
    """The flags of each isolation mode in turn."""
    return ("--isolation", request.param)
