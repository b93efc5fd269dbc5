"""The `distributed` marker and the `dist` fixture: which cases need ranks, and the group that each rank joins."""

import itertools
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from testrunner.worker.compat import pytest_fixtures

if TYPE_CHECKING:
    from testrunner.protocol.journal import Backend

_BACKENDS = ("gloo", "nccl", "mpi")
_USAGE = 'distributed(world_size=2, backends=["gloo"])'
_groups = itertools.count()


class Dist(NamedTuple):
    """One rank's place in the default process group."""

    rank: int
    world_size: int
    backend: str
    device: Any  # a torch.device


def pytest_configure(config: pytest.Config) -> None:
    if not any(line.replace("(", ":").split(":")[0] == "distributed" for line in config.getini("markers")):
        config.addinivalue_line(
            "markers", f"{_USAGE}: run a case that uses the dist fixture on that many ranks"
        )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if mark := _acting_mark(metafunc.definition):
        metafunc.parametrize("dist", _read(mark)[1], indirect=True)


def ranks_wanted(item: pytest.Item) -> "tuple[Backend, int] | None":
    """The backend and world size of a case that must run on ranks."""
    if mark := _acting_mark(item):
        # A mark on one parameter may change the world size, but the function's own mark has chosen the backend.
        backend: Any = item.callspec.params.get("dist") if hasattr(item, "callspec") else None
        return (backend, _read(mark)[0]) if backend else None
    return None


def _acting_mark(item: pytest.Item) -> pytest.Mark | None:
    mark = item.get_closest_marker("distributed")
    return mark if mark and pytest_fixtures.comes_from(item, "dist", __name__) else None


def _read(mark: pytest.Mark) -> tuple[int, list[str]]:
    def arguments(world_size: int = 2, backends: Sequence[str] = ("gloo",)) -> tuple[int, list[str]]:
        names = list(dict.fromkeys([backends] if isinstance(backends, str) else backends))
        if type(world_size) is not int or world_size < 1:
            raise TypeError(f"world_size is {world_size!r}, not a whole number from 1")
        if not names or not set(names) <= set(_BACKENDS):
            raise TypeError(f"backends is {backends!r}, not a list out of {', '.join(_BACKENDS)}")
        return world_size, names

    try:
        return arguments(*mark.args, **mark.kwargs)
    except TypeError as error:
        problem = str(error).rpartition("arguments() ")[2]
    pytest.fail(f"bad distributed marker: {problem}. Write it as @pytest.mark.{_USAGE}.", pytrace=False)


@pytest.fixture
def dist(request: pytest.FixtureRequest) -> Dist:
    """A new default process group, for a case with the `distributed` marker."""
    wanted = ranks_wanted(request.node)
    if wanted is None:
        pytest.fail(f"the dist fixture needs @pytest.mark.{_USAGE} on the test function.", pytrace=False)
    import torch
    import torch.distributed

    # A rank that left its group at teardown would break the others' last collective, and take the blame away
    # from a rank that failed. So a group lasts until every rank has ended its case.
    _leave_group()
    if not (number := next(_groups)):
        request.config.add_cleanup(_leave_group)
    (backend, world_size), rank = wanted, int(os.environ["RANK"])
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if backend == "mpi":
        torch.distributed.init_process_group(backend)
    else:
        store = torch.distributed.FileStore(
            os.path.join(os.environ["TEMP_DIR"], f"group-{number}"), world_size
        )
        torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size)
    return Dist(rank, world_size, backend, device)


def _leave_group() -> None:
    import torch.distributed

    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
