"""Calls that differ between operating systems. Outside Linux, most do nothing or return an empty result."""

import os
import select
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from io import FileIO
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import socket

LINUX = sys.platform == "linux"
POSIX = os.name == "posix"
CAN_FORK_WARM = LINUX  # macOS's system libraries do not survive a fork without exec

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC = 1
_SYS_PIDFD_OPEN = 434


@cache
def libc() -> Any:
    import ctypes

    return ctypes.CDLL(None)


def adopt_orphans() -> None:
    if LINUX:
        libc().prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with(parent: int) -> None:
    if LINUX:
        libc().prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
        if os.getppid() != parent:
            os._exit(1)


def memory_file() -> int:
    """Create an in-memory file through libc. Some Python builds, as conda-forge's, lack `os.memfd_create`."""
    return _checked(libc().memfd_create(b"testrunner", _MFD_CLOEXEC))


def process_descriptor(pid: int) -> int:
    """Open a descriptor that becomes readable when the process ends. Some builds lack `os.pidfd_open`."""
    return _checked(libc().syscall(_SYS_PIDFD_OPEN, pid, 0))


def _checked(descriptor: int) -> int:
    if descriptor < 0:
        raise OSError("the kernel gave no descriptor")
    return descriptor


def read_text(path: str) -> str:
    try:
        with FileIO(path) as stream:  # tests often replace `open`, or forbid it in an event loop
            return os.fsdecode(stream.read())
    except OSError:
        return ""


def proc(path: str) -> str:
    return read_text(f"/proc/{path}")


def _listing(path: str) -> list[int]:
    return [int(name) for name in os.listdir(f"/proc/{path}") if name.isdigit()] if LINUX else []


def processes() -> list[int]:
    return _listing("")


def children() -> list[int]:
    """Those that are still running."""
    return [pid for pid in processes() if _is_running_child(pid)]


def _is_running_child(pid: int) -> bool:
    try:
        return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    except ChildProcessError:
        return False


def stat_of(pid: int) -> list[str]:
    """The fields of /proc/PID/stat that follow the name. They are zeros if the process is gone."""
    return proc(f"{pid}/stat").rpartition(")")[2].split() or ["0"] * 8


def parent_of(pid: int) -> int:
    """0 if the process has ended."""
    state, parent, *_ = stat_of(pid)
    return 0 if state == "Z" else int(parent)


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def own_program() -> list[str]:
    """The words that started this program, without its arguments."""
    return [sys.executable, *sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]]


def command_line(pid: int) -> str:
    return proc(f"{pid}/cmdline").replace("\0", " ").strip()


def other_threads() -> list[str]:
    """The names of this process's threads other than the main one, native threads included."""
    return [proc(f"self/task/{task}/comm").strip() for task in _listing("self/task") if task != os.getpid()]


def descriptors(pid: int | str = "self") -> dict[int, str]:
    """Map each open file descriptor to its target, such as a path or `socket:[123]`."""
    found = {}
    with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
        for descriptor in _listing(f"{pid}/fd"):
            with suppress(OSError):
                found[descriptor] = os.readlink(f"/proc/{pid}/fd/{descriptor}")
    return found


def open_sockets() -> set[int]:
    """This process's sockets, less those that have been shut down or whose peer has gone."""
    sockets = {descriptor for descriptor, target in descriptors().items() if target.startswith("socket:")}
    poller = select.poll()
    for descriptor in sockets:
        poller.register(descriptor, select.POLLRDHUP)
    return sockets.difference(descriptor for descriptor, _ in poller.poll(0))


@contextmanager
def short_address(folder: str, name: str) -> Iterator[str]:
    """An address for a socket in this folder, whose own path may be over the limit of 108 bytes."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/{name}"
    finally:
        os.close(descriptor)


def peer_of(connection: "socket.socket") -> tuple[int, int]:
    """The process id and the user at the other end of a local socket."""
    import socket

    pid, user, _ = memoryview(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)).cast("I")
    return pid, user


def shared_memory() -> set[str]:
    """The writable mappings that forks would share."""
    return {line for line in proc("self/maps").splitlines() if " rw-s " in line}


def binaries() -> set[str]:
    """The shared libraries in this process. Asking the loader is ten times quicker than reading `/proc`."""
    import ctypes

    paths: list[bytes] = []

    def note(info: Any, *_: object) -> int:
        paths.append(info[1] or b"")  # the second field of `struct dl_phdr_info`
        return 0

    if LINUX:
        callback = ctypes.PYFUNCTYPE(
            ctypes.c_int, ctypes.POINTER(ctypes.c_char_p), ctypes.c_size_t, ctypes.c_void_p
        )
        ctypes.PyDLL(None).dl_iterate_phdr(callback(note), None)
    return {os.fsdecode(path) for path in paths if b"/" in path}


def fixed_listening_ports() -> set[int]:
    """The TCP ports that anything on this machine listens on, less those that the system hands out."""
    first_free = int((proc("sys/net/ipv4/ip_local_port_range") or "32768").split()[0])
    rows = [line.split() for name in ("tcp", "tcp6") for line in proc(f"net/{name}").splitlines()[1:]]
    ports = {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A"}  # the state LISTEN
    return {port for port in ports if port < first_free}


class Memory(NamedTuple):
    """Bytes of one process. The pages of files are left out, since the kernel can drop those."""

    anonymous: int
    resident: int  # with shared memory
    peak: int  # of `resident`, since the process began


def memory_of(pid: int | str = "self") -> Memory:
    """All are 0 if the process has ended."""
    rows = (line.split() for line in proc(f"{pid}/status").splitlines() if line.startswith(("Rss", "VmHWM")))
    sizes = {row[0]: int(row[1]) * 1024 for row in rows}
    anonymous, shared, files, peak = (
        sizes.get(f"{n}:", 0) for n in ("RssAnon", "RssShmem", "RssFile", "VmHWM")
    )
    return Memory(anonymous, anonymous + shared, peak - files)


def be_killed_first() -> None:
    """Have the kernel choose this process and its children before all others when memory runs out."""
    with suppress(OSError), open("/proc/self/oom_score_adj", "wb") as score:
        score.write(b"1000")


def cgroup_folders(controller: str) -> list[str]:
    """Where this process's control group and those above it may be, in either version. The outermost is first."""
    folders = []
    for line in proc("self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, parts = f"/sys/fs/cgroup/{controller if controllers else ''}", group.rstrip("/").split("/")
            folders += [top + "/".join(parts[: depth + 1]) for depth in range(len(parts))]
    return folders


def cgroup_cores() -> float | None:
    """The tightest CPU quota on this process's control group or any above it."""
    limits = []
    for folder in cgroup_folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(ValueError):
                quota, period = (
                    int(word) for name in names for word in read_text(f"{folder}/{name}").split()
                )
                limits += [quota / period] if quota > 0 else []
    return min(limits, default=None)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if LINUX else os.cpu_count() or 1
    return max(1, min(cores, round(cgroup_cores() or cores)))
