"""What ranks need in order to meet: a port of their own, or MPI's launcher and its shared memory."""

import os
import random
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from testrunner.errors import RunnerError

# Below the range from which systems pick ports for outgoing connections, and clear of torch's 29400 and 29500.
_PORTS = range(20_000, 29_000)
_MPICH_MEMORY = re.compile(rb"(?m) (/dev/shm/mpich_\w+)$")
# By these, mpiexec finds an allocation of Slurm, PBS, LSF, Grid Engine, LoadLeveler or Cobalt, and its hosts.
_ALLOCATION = re.compile(r"(SLURM|PBS|LSB|PE|SGE|LOADL|COBALT)_\w+")
# These name a launcher or hosts for mpiexec, or belong to the `srun` or `mpiexec` that started the runner.
_OUTER_LAUNCH = re.compile(
    r"(I_MPI_)?HYDRA_(BOOTSTRAP|LAUNCHER|RMK|HOST_FILE)\w*|(PMI|PMIX(?!_MCA|_INSTALL)|OMPI_COMM_WORLD)_\w+"
)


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
    """Look on PATH, and then beside the interpreter, since its virtual environment may not be activated."""
    folders = [os.environ.get("PATH", "") if path is None else path, os.path.dirname(sys.executable)]
    return shutil.which(name, path=os.pathsep.join(folders))


def mpiexec_name() -> str:
    return os.environ.get("TESTRUNNER_MPIEXEC") or "mpiexec"


def mpiexec() -> tuple[str, ...]:
    """Return the mpiexec command with the flags that its MPI needs. Empty if mpiexec is not found."""
    program = find_program(mpiexec_name())
    if program is None:
        return ()
    version = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
    if any(name in version.stdout + version.stderr for name in ("Open MPI", "OpenRTE", "open-mpi")):
        return (program, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none")
    return (program,)


def allocation_variables(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if _ALLOCATION.fullmatch(name)}


def on_this_machine(env: Mapping[str, str]) -> dict[str, str]:
    """The environment for an mpiexec that starts every rank here, where the runner can supervise it."""
    return {
        name: value
        for name, value in env.items()
        if not (_ALLOCATION.fullmatch(name) or _OUTER_LAUNCH.fullmatch(name))
    }


def open_mpi_variables(folder: str) -> dict[str, str]:
    """Return variables that make Open MPI 4 and 5 put temporary files in `folder`, as a kill leaves them."""
    memory = ("OMPI_MCA_btl_sm_backing_directory", "OMPI_MCA_btl_vader_backing_directory")
    return dict.fromkeys((*memory, "PRTE_MCA_prte_tmpdir_base", "OMPI_MCA_orte_tmpdir_base"), folder)


def unlink_mpich_memory(pids: Iterable[int]) -> None:
    """Delete the /dev/shm files of these ranks. Call it before killing them: MPICH would leave the files."""
    for pid in pids:
        with suppress(OSError):
            for path in set(_MPICH_MEMORY.findall(Path(f"/proc/{pid}/maps").read_bytes())):
                os.unlink(path)
