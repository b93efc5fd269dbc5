"""Library servers that outlive a run. A later run takes a fork of one in place of a new interpreter.

A kept server has none of the project's code, so no edit outdates it. All else that it has read is checked each time.
"""

import os
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from testrunner.execution.attempt import launcher
from testrunner.execution.attempt.launcher import Process
from testrunner.execution.daemon.shelf import Item, Shelf
from testrunner.execution.servers.interpreter import Interpreter, Server
from testrunner.model import Value
from testrunner.project import stamps
from testrunner.project.file_tree import digest
from testrunner.protocol import messages, origins
from testrunner.protocol.file_search import file_holds
from testrunner.protocol.imports import package_of
from testrunner.protocol.machine_variables import READ_AT_START, SET_BY_THE_SHELL
from testrunner.protocol.requests import (
    JOB_VARIABLES,
    SLOT_VARIABLES,
    WHOLE_ENVIRONMENT,
    AskInputs,
    Boot,
    Extension,
    Inputs,
    Relaunch,
)

_LONGEST_IMPORT = 120.0
_MOST_PACKAGE_HAZARDS = 3  # after this many unsafe imports from one package, the rest of it is not tried
_MOST_RECIPES = 2  # for which one run has servers kept


class _Facts(Value, frozen=True):
    """What is known of a kept server. It is in memory only, since it holds the values of variables."""

    environment: dict[bytes, bytes]  # that it started with
    assumed: dict[str, str]  # the variables that were set while it imported
    labels: frozenset[str] = frozenset()
    tried: frozenset[str] = frozenset()  # the imports that it has made or refused
    stamps: dict[str, int] = {}
    modules: dict[str, frozenset[str]] = {}  # each folder on its `sys.path` -> what could be imported from it
    variables: frozenset[str] = frozenset()  # this and the next are as in `Inputs`
    binaries: tuple[str, ...] = ()
    unread: frozenset[str] = frozenset()  # variables whose names are known to be in none of the binaries

    def differing(self, environment: Mapping[str, str]) -> set[str]:
        return {os.fsdecode(name) for name, _ in self.environment.items() ^ _as_bytes(environment).items()}

    def holds(self, environment: Mapping[str, str]) -> bool:
        names = self.differing(environment)
        others = names - SET_BY_THE_SHELL
        return (
            names.isdisjoint(self.variables)
            and not (WHOLE_ENVIRONMENT in self.variables and any(not n.startswith("PYTEST_") for n in others))
            and stamps.hold(self.stamps)
            and all(_importable(folder) == then for folder, then in self.modules.items())
            and not any(file_holds(path, name) for name in others - self.unread for path in self.binaries)
        )


@dataclass(frozen=True)
class Wanted:
    """What a run would have liked a kept server to have."""

    boot: Boot
    cwd: Path
    environment: dict[str, str]
    libraries: Sequence[str]
    set_variables: dict[str, str]  # by the project, as pytest starts


class KeptServers:
    def __init__(self, shelf: Shelf) -> None:
        self.hash_seed = shelf.hash_seed
        self._shelf = shelf
        self._checked: dict[str, _Facts | None] = {}
        self._misleading: set[str] = set()
        self._wanted: dict[str, Wanted] = {}

    def _facts(self, key: str, environment: Mapping[str, str]) -> _Facts | None:
        """Those of the server on the shelf, if it is still what a new interpreter would become."""
        if key not in self._checked:
            item = self._shelf.items.get(key)
            facts = msgspec.msgpack.decode(item.facts, type=_Facts) if item else None
            self._checked[key] = facts if facts and facts.holds(environment) else None
        return None if key in self._misleading else self._checked[key]

    def has(self, boot: Boot, cwd: Path, environment: Mapping[str, str]) -> bool:
        return bool(self._facts(_key(boot, cwd, environment), environment))

    def relaunch(self, boot: Boot, cwd: Path, environment: dict[str, str], log: str) -> Interpreter | None:
        key = _key(boot, cwd, environment)
        if (facts := self._facts(key, environment)) is None:
            return None
        kept, (ours, theirs) = _interpreter(self._shelf.items[key], facts), socket.socketpair()
        harmless = sorted(facts.differing(environment))
        request = Relaunch(replace(boot, requests=theirs.fileno()), environment, str(cwd), harmless)
        with theirs, kept.connect(kept.servers[0]) as channel, suppress(OSError):
            return Interpreter(launcher.relaunch(channel, request, log), ours, facts.labels)
        ours.close()
        self._checked[key] = None
        return None

    def has_misled(self, boot: Boot, cwd: Path, environment: Mapping[str, str]) -> None:
        """One of its imports has turned out to differ from a job's own. The rest of this run does without it."""
        self._misleading.add(_key(boot, cwd, environment))

    def want(self, wanted: Wanted) -> None:
        if len(self._wanted) < _MOST_RECIPES:
            self._wanted.setdefault(_key(wanted.boot, wanted.cwd, wanted.environment), wanted)

    def restock(self) -> None:
        """Make the servers that the run has wanted. This takes as long as their imports, so nobody waits for it."""
        for key, wanted in self._wanted.items() if self._wanted and self._shelf.take_turn() else ():
            with suppress(OSError):
                self._restock(key, wanted)

    def _restock(self, key: str, wanted: Wanted) -> None:
        began, environment = time.time(), wanted.environment
        if facts := self._facts(key, environment):
            interpreter = _interpreter(self._shelf.items[key], facts)
            unread = facts.unread | facts.differing(environment)
            if facts.tried.issuperset(wanted.libraries):
                if unread != facts.unread:
                    self._put(key, interpreter.servers[0], msgspec.structs.replace(facts, unread=unread))
                return
        else:
            self._shelf.remove(key)
            facts = _Facts(_as_bytes(environment), self._to_assume(key, wanted))
            scratch = tempfile.mkdtemp(prefix="testrunner-kept-")  # its keeper removes it
            boot = replace(wanted.boot, scratch=scratch, artifacts=scratch, interactive=False)
            boot = replace(boot, instruments=[name for name in boot.instruments if name == "trace"])
            interpreter = Interpreter.start(boot, wanted.cwd, environment, os.path.join(scratch, "log"))
        steps = [step for step in wanted.libraries if step not in facts.tried]
        server = _import_all(interpreter, steps, facts.assumed, before_pytest=wanted.boot.serves == "pytest")
        with interpreter.connect(server) as channel:
            messages.send(channel, AskInputs())
            inputs: Inputs | None = messages.receive(channel)
        # A file that was written while the server read it gives no stamp, and so no server.
        if inputs and (new := stamps.take(set(inputs.files) - facts.stamps.keys(), since=began)) is not None:
            facts = msgspec.structs.replace(
                facts,
                labels=server.labels,
                tried=facts.tried.union(steps),
                stamps=facts.stamps | new,
                modules=facts.modules or {folder: _importable(folder) for folder in inputs.path},
                variables=frozenset(inputs.variables),
                binaries=tuple(inputs.binaries),
                unread=frozenset(),
            )
            self._put(key, server, facts)

    def _to_assume(self, key: str, wanted: Wanted) -> dict[str, str]:
        """A conftest may set a variable before or after it imports a library. If one guess misleads, try the other."""
        theirs = {name: value for name, value in wanted.set_variables.items() if name not in SLOT_VARIABLES}
        pytests = {name: value for name, value in theirs.items() if name.startswith("PYTEST_")}
        earlier = self._checked.get(key) if key in self._misleading else None
        return pytests if earlier and earlier.assumed == theirs else theirs

    def _put(self, key: str, server: Server, facts: _Facts) -> None:
        descriptors = (server.requests.fileno(), server.interpreter.process.fileno())
        self._shelf.put(key, Item(msgspec.msgpack.encode(facts), descriptors))


def _key(boot: Boot, cwd: Path, environment: Mapping[str, str]) -> str:
    """All that an interpreter has fixed before it imports anything."""
    names = ("HOME", "TMPDIR", "VIRTUAL_ENV")
    variables = sorted(
        each for each in environment.items() if each[0] in names or each[0].startswith(READ_AT_START)
    )
    return digest(ascii((boot.serves, "trace" in boot.instruments, cwd, variables)).encode())


def _as_bytes(environment: Mapping[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}


def _importable(folder: str) -> frozenset[str]:
    try:
        names = os.listdir(folder)
    except OSError:
        return frozenset()
    if origins.is_library(f"{folder}{os.sep}"):
        return frozenset(map(ascii, names)) - {ascii("__pycache__")}
    paths = ((name, os.path.join(folder, name, "__init__.py")) for name in names)
    return frozenset(
        ascii(name) for name, path in paths if name.endswith((".py", ".so")) or os.path.exists(path)
    )


def _interpreter(item: Item, facts: _Facts) -> Interpreter:
    requests, control = (socket.socket(fileno=os.dup(each)) for each in item.descriptors)
    return Interpreter(Process(control, lambda _: None), requests, facts.labels)


def _import_all(
    interpreter: Interpreter, steps: Iterable[str], assume: dict[str, str], *, before_pytest: bool
) -> Server:
    """The server that has taken as many of the steps as are safe."""
    server, pending, hazards = interpreter.servers[0], list(steps), Counter[str]()
    seen, varying = set(pending), [*JOB_VARIABLES, *SLOT_VARIABLES]
    while True:
        request = Extension(
            "libraries", pending, varying=varying, assume=assume, before_pytest=before_pytest, is_kept=True
        )
        match interpreter.extend(server, request, _LONGEST_IMPORT):
            case None:
                raise ConnectionError("the server has died")
            case (loaded, None):
                refused = pending[loaded.done]
                hazards[package_of(refused)] += 1
                instead = [step for step in loaded.instead if step not in seen]
                seen.update(instead)
                pending[loaded.done : loaded.done + 1] = instead
                pending = [step for step in pending if hazards[package_of(step)] < _MOST_PACKAGE_HAZARDS]
            case (loaded, Server() as server):
                if not (pending := pending[loaded.done :]):
                    return server
