"""What ranks need in order to meet: a port of their own, or MPI's launcher and its shared memory."""

import os
import random
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from testrunner.errors import RunnerError

# Below the range from which systems pick ports for outgoing connections, and clear of torch's 29400 and 29500.
_PORTS = range(20_000, 29_000)
_MPICH_MEMORY = re.compile(rb"(?m) (/dev/shm/mpich_\w+)$")


@contextmanager
def reserved_port() -> Iterator[int]:
    """A free TCP port. Holding the UDP port of the same number keeps every other runner off it."""
    for port in random.SystemRandom().sample(_PORTS, 200):
        with socket.socket(type=socket.SOCK_DGRAM) as reservation:
            try:
                reservation.bind(("127.0.0.1", port))
                with socket.socket() as trial:
                    trial.bind(("", port))  # as torch's store will, but without listening
            except OSError:
                continue
            yield port
            return
    raise RunnerError(f"found no free port from {_PORTS[0]} to {_PORTS[-1]} on 127.0.0.1. Is loopback up?")


def find_program(name: str, path: str | None = None) -> str | None:
    """Also beside the interpreter, since a virtual environment need not be activated."""
    folders = [os.environ.get("PATH", "") if path is None else path, os.path.dirname(sys.executable)]
    return shutil.which(name, path=os.pathsep.join(folders))


def mpiexec_name() -> str:
    return os.environ.get("TESTRUNNER_MPIEXEC") or "mpiexec"


def mpiexec() -> tuple[str, ...]:
    """The launcher with the flags that its implementation needs, or nothing where there is none."""
    program = find_program(mpiexec_name())
    if program is None:
        return ()
    version = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
    if any(name in version.stdout + version.stderr for name in ("Open MPI", "OpenRTE", "open-mpi")):
        return (program, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none")
    return (program,)


def open_mpi_variables(folder: str) -> dict[str, str]:
    """These keep the files that a killed Open MPI leaves in the job's folder. Version 4 has other names than 5."""
    memory = ("OMPI_MCA_btl_sm_backing_directory", "OMPI_MCA_btl_vader_backing_directory")
    return dict.fromkeys((*memory, "PRTE_MCA_prte_tmpdir_base", "OMPI_MCA_orte_tmpdir_base"), folder)


def unlink_mpich_memory(pids: Iterable[int]) -> None:
    """Call before killing these ranks. MPICH has no setting for the folder, and only cleans up as it finalizes."""
    for pid in pids:
        with suppress(OSError):
            for path in set(_MPICH_MEMORY.findall(Path(f"/proc/{pid}/maps").read_bytes())):
                os.unlink(path)
