import pytest

pytest.register_assert_rewrite("support")

from support import Project  # noqa: E402
from warm import WarmProject  # noqa: E402


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project").write({"pyproject.toml": "[tool.pytest.ini_options]\n"})


@pytest.fixture
def warm(tmp_path):
    yield (project := WarmProject(tmp_path))
    project.end_servers()


@pytest.fixture(params=["fork", "spawn"])
def isolation(request):
    """The flags of each isolation mode in turn."""
    return ("--isolation", request.param)
