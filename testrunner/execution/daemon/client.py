"""Having a daemon carry out a command. Every run imports this first, so it imports next to nothing.

The daemon forks for each caller. The fork sends its process id, and gets the command with the caller's
variables, folder and standard streams. It answers with the exit code.
"""

import marshal
import os
import signal
import socket
import stat
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress

from testrunner import system

MOST_BYTES = 200_000  # of a message
END = b"end"  # in place of a command
_PATIENCE = 1.0  # seconds for a daemon's answer
_START = 30.0  # the same for one that has just been started
_LOST = 3  # the exit code for a fault of the runner
_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
_STATUS = ("Uid", "Gid", "Groups", "Umask", "Cpus_allowed:", "Seccomp:", "NoNewPrivs", "CapEff")
_VARIABLES = ("PYTHON", "LANG", "LC_", "LD_", "TZ")  # prefixes of those that Python reads as it starts
_BOOTSTRAP = "import sys; sys.path[0] = sys.argv[1]; from testrunner.cli.daemon import main; main()"


class Call:
    """A command that a daemon's fork has taken on."""

    def __init__(self, connection: socket.socket, pid: int) -> None:
        self._connection, self.pid = connection, pid

    def fileno(self) -> int:
        """It is readable once the command has ended."""
        return self._connection.fileno()

    def send_signal(self, number: int) -> None:
        if self._connection.fileno() >= 0:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def wait(self) -> int:
        """Closing the connection early, as by being killed, ends the command."""
        with self._connection, suppress(ConnectionError):
            if answer := self._connection.recv(16):
                return int(answer)
        print("error: the process that was running this command has been killed.", file=sys.stderr)
        return _LOST

    def wait_in_its_place(self) -> int:
        """Wait, and pass on the signals that this process gets."""
        numbers = (getattr(signal, name) for name in _FORWARDED)
        earlier = {number: signal.signal(number, lambda got, _: self.send_signal(got)) for number in numbers}
        try:
            return self.wait()
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)


def folder() -> str:
    return os.path.join(os.environ.get("TMPDIR") or "/tmp", f"testrunner-warm-{os.geteuid()}")


def _is_private() -> bool:
    try:
        status = os.lstat(folder())
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def is_possible(arguments: Sequence[str]) -> bool:
    """Not from inside a job, and not for a path like /dev/fd/63, which only the caller has."""
    names_a_descriptor = any("/dev/fd/" in each or "/proc/self/" in each for each in arguments)
    return system.CAN_FORK_WARM and "TESTRUNNER_SLOT" not in os.environ and not names_a_descriptor


def _hash(value: object) -> str:
    data = ascii(value).encode()
    return f"{zlib.crc32(data):08x}{zlib.adler32(data):08x}"


def _traits() -> str:
    """A hash of all that a daemon's fork cannot take over from its caller."""
    status = [line for line in system.proc("self/status").splitlines() if line.startswith(_STATUS)]
    places = [os.readlink(f"/proc/self/{name}") for name in ("root", "ns/net", "ns/mnt", "ns/pid", "ns/user")]
    variables = sorted(each for each in os.environ.items() if each[0].startswith(_VARIABLES))
    python = (sys.executable, sys.prefix, os.path.realpath(__file__))
    return _hash((status, places, variables, python, system.proc("self/limits"), os.nice(0)))


def name_for(root: str) -> str:
    """The name of the socket at which this process finds the project's daemon."""
    return f"{_hash(root)}-{_traits()}"


def names_of_any(root: str) -> list[str]:
    """The sockets of all of the project's daemons, such as those for other interpreters."""
    return [name for name in os.listdir(folder()) if name.startswith(_hash(root))] if _is_private() else []


def names_here() -> Iterator[str]:
    """The sockets that exist for the current folder and those above it."""
    with suppress(OSError):
        existing, place = os.listdir(folder()) if _is_private() else [], os.getcwd()
        while existing:
            if any(name.startswith(_hash(place)) for name in existing):
                yield name_for(place)
            if place == (place := os.path.dirname(place)):
                return


def _connect(name: str, patience: float) -> tuple[socket.socket, int] | None:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with suppress(OSError, ValueError), system.short_address(folder(), name) as address:
        connection.settimeout(patience)
        connection.connect(address)
        if system.peer_of(connection)[1] == os.geteuid():
            pid = int(connection.recv(16))
            connection.settimeout(None)
            return connection, pid
    connection.close()
    return None


def call(
    name: str, arguments: Sequence[str], streams: Sequence[int] = (0, 1, 2), *, is_new: bool = False
) -> Call | None:
    """None if the daemon is missing, dead, outdated or does not answer. Nothing has been run then."""
    request = marshal.dumps((list(arguments), sys.argv, sys.path, dict(os.environ), os.getcwd()))
    if len(request) < MOST_BYTES and (found := _connect(name, _START if is_new else _PATIENCE)):
        with suppress(OSError):
            socket.send_fds(found[0], [request], streams)
            return Call(*found)
        found[0].close()
    return None


def end(name: str) -> None:
    if found := _connect(name, _PATIENCE):
        with found[0] as connection, suppress(OSError):
            connection.send(END)
            connection.recv(1)
    remove_socket(os.path.join(folder(), name))


def remove_socket(path: str) -> None:
    """The last one takes its folder with it. A daemon and the command that ends it may both be here."""
    with suppress(OSError):
        os.unlink(path)
    with suppress(OSError):
        os.rmdir(os.path.dirname(path))


_started: list[object] = []  # or Python would warn that they are still running


def start(name: str, idle: float, *, is_for_us: bool = False) -> bool:
    """Start a daemon, in place of any other of this name. One that `is_for_us` ends with this process."""
    import subprocess

    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        os.makedirs(folder(), mode=0o700, exist_ok=True)
        if not _is_private():
            return False
        with system.short_address(folder(), name) as address:
            with suppress(FileNotFoundError):
                os.unlink(address)
            listener.bind(address)
        listener.listen()
        package, parent = os.path.dirname(os.path.dirname(system.__file__)), os.getpid() if is_for_us else 0
        settings = [listener.fileno(), os.path.join(folder(), name), idle, parent]
        _started.append(
            subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, package, *map(str, settings)],
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        )
        return True
    return False
