"""What a job that spawns a child tells the runner and the warm process, and how they reach each other."""

import os
import sys
from contextlib import AbstractContextManager
from typing import Any

from testrunner import system
from testrunner.protocol.messages import message

SOCKET = "spawn.socket"  # in the run's scratch folder
MOST_DESCRIPTORS = 250  # what one message can carry

_INHERITED_STATUS = ("Uid", "Gid", "Groups", "SigIgn", "SigBlk", "Cpus_allowed", "Seccomp", "NoNewPrivs")


@message
class SpawnRequest:
    """To the runner, which answers with a byte and hands the connection on to a warm process, or closes it."""

    needed: list[str]  # the modules that the child will import to unpickle its target, in order
    files: dict[str, str]  # the caller's modules outside the standard library
    callers: list[str]  # the files of the job's modules
    path: list[str]
    environment: dict[str, str]
    cwd: str


@message
class ChildSetup:
    """To the warm process. The descriptors follow: a handle on the job, then those for `numbers`."""

    needed: list[str]
    environment: dict[str, str]
    cwd: str
    traits: list[str]
    umask: int
    limits: list[tuple[int, int]]
    numbers: list[int]  # where the child expects each descriptor
    payload: int  # this and the next two are descriptor numbers, each among `numbers`
    sentinel: int
    tracker: int
    command: list[str]  # starts the same child in a fresh interpreter, as a fallback


def address(scratch: str) -> AbstractContextManager[str]:
    """The runner's socket."""
    return system.short_address(scratch, SOCKET)


def real_environment() -> dict[str, str]:
    """What a new process would get, which includes what native code has set behind `os.environ`."""
    import ctypes

    entries: Any = ctypes.POINTER(ctypes.c_char_p).in_dll(system.libc(), "environ")
    environment: dict[str, str] = {}
    for entry in entries if entries else ():
        if entry is None:
            break
        name, _, value = os.fsdecode(entry).partition("=")
        environment.setdefault(name, value)
    return environment


def status() -> dict[str, str]:
    with open("/proc/thread-self/status", encoding="utf-8", errors="replace") as stream:
        return {name: value.strip() for name, _, value in (line.partition(":") for line in stream)}


def traits() -> list[str]:
    """Return what a spawned child inherits, such as user and namespaces. A warm child must match it."""
    fields = status()
    places = [os.readlink(f"/proc/thread-self/{name}") for name in ("root", "ns/net", "ns/mnt", "ns/user")]
    priority = str(os.getpriority(os.PRIO_PROCESS, 0))
    return [*(fields.get(name, "") for name in _INHERITED_STATUS), *places, priority, sys.executable]
