"""Library servers that outlive a run. A later run takes a fork of one in place of a new interpreter.

A kept server has none of the project's code, so no edit outdates it. All else that it has read is checked each time.
"""

import marshal
import os
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from testrunner.execution.attempt import launcher
from testrunner.execution.attempt.launcher import Process
from testrunner.execution.daemon.shelf import Item, Shelf
from testrunner.execution.servers.interpreter import Interpreter, Server
from testrunner.execution.servers.kept_facts import Facts
from testrunner.project.file_tree import digest
from testrunner.protocol import messages
from testrunner.protocol.imports import package_of
from testrunner.protocol.machine_variables import READ_AT_START
from testrunner.protocol.requests import (
    JOB_VARIABLES,
    SLOT_VARIABLES,
    AskInputs,
    Boot,
    Extension,
    PreloadKind,
    Relaunch,
)

_LONGEST_IMPORT = 120.0
_MOST_PACKAGE_HAZARDS = 20  # after this many unsafe imports from one package, the rest of it is not tried
_STARTED = " with pytest"  # ends the key of a library server's fork in which pytest has begun to start
_MOST_RECIPES = 2  # for which one run has servers kept


@dataclass(frozen=True)
class Wanted:
    """What a run would have liked a kept server to have."""

    boot: Boot
    cwd: Path
    environment: dict[str, str]
    args: tuple[str, ...]  # for pytest
    libraries: Sequence[str]
    set_variables: dict[str, str]  # by the project, as pytest starts


class KeptServers:
    def __init__(self, shelf: Shelf) -> None:
        self.hash_seed = shelf.hash_seed
        self._shelf = shelf
        self._checked: dict[str, Facts | None] = {}
        self._misleading: dict[str, Facts | None] = {}
        self._dead: set[str] = set()
        self._taken: dict[str, Facts] = {}
        self._is_restocking = False
        self._wanted: dict[str, Wanted] = {}

    def _facts(self, key: str, environment: Mapping[str, str], args: tuple[str, ...] = ()) -> Facts | None:
        """Those of the server on the shelf, if they still hold."""
        item = self._shelf.items.get(key)
        if item is None or key in self._dead or key.removesuffix(_STARTED) in self._misleading:
            return None
        if key not in self._checked and (facts := Facts(**marshal.loads(item.facts))).args == args:
            self._checked[key] = facts if facts.holds(environment, is_patient=self._is_restocking) else None
        return found if (found := self._checked.get(key)) and found.args == args else None

    def has(self, boot: Boot, cwd: Path, environment: Mapping[str, str]) -> bool:
        return bool(self._facts(_key(boot, cwd, environment), environment))

    def relaunch(
        self, boot: Boot, cwd: Path, environment: dict[str, str], args: tuple[str, ...], log: str
    ) -> Interpreter | None:
        """A fork of the best server that holds. pytest will get `args`."""
        library = _key(boot, cwd, environment)
        started = [] if _has_coverage(boot) else [(library + _STARTED, args)]
        for key, needed in [*started, (library, ())]:
            if facts := self._facts(key, environment, needed):
                kept, (ours, theirs) = _interpreter(self._shelf.items[key], facts), socket.socketpair()
                request = Relaunch(
                    replace(boot, requests=theirs.fileno()), str(cwd), facts.changes(environment)
                )
                with theirs, kept.connect(kept.servers[0]) as channel, suppress(OSError):
                    interpreter = Interpreter(launcher.relaunch(channel, request, log), ours, facts.labels)
                    self._taken[library] = facts
                    return interpreter
                ours.close()
                self._dead.add(key)
        return None

    def still_holds(self, boot: Boot, cwd: Path, environment: Mapping[str, str]) -> bool:
        """Check again the server that `relaunch` has taken."""
        key = _key(boot, cwd, environment)
        return key in self._taken and key not in self._misleading and self._taken[key].holds(environment)

    def has_misled(self, boot: Boot, cwd: Path, environment: Mapping[str, str]) -> None:
        """One of its imports has turned out to differ from a job's own. The rest of this run does without it."""
        key = _key(boot, cwd, environment)
        self._misleading.setdefault(key, self._facts(key, environment))

    def want(self, wanted: Wanted) -> None:
        if len(self._wanted) < _MOST_RECIPES:
            self._wanted.setdefault(_key(wanted.boot, wanted.cwd, wanted.environment), wanted)

    def restock(self) -> None:
        """Make the servers that the run has wanted. The caller does not wait for that."""
        self._is_restocking = True
        self._checked = {key: facts for key, facts in self._checked.items() if facts}
        for key, wanted in self._wanted.items():
            for _ in range(2):  # the first try may find that the library server is dead
                try:
                    self._restock(key, wanted)
                    break
                except ConnectionError:
                    self._dead |= {key, key + _STARTED}
                except OSError:
                    break

    def _restock(self, key: str, wanted: Wanted) -> None:
        environment, serves_pytest = wanted.environment, wanted.boot.serves == "pytest"
        started = self._facts(key + _STARTED, environment, wanted.args)
        if started and started.tried.issuperset(wanted.libraries):
            self._note_unread(key + _STARTED, started, environment)
            return
        self._shelf.remove(key + _STARTED)
        began = time.time()
        if facts := self._facts(key, environment):
            server = _interpreter(self._shelf.items[key], facts).servers[0]
            facts = self._note_unread(key, facts, environment)
        else:
            self._shelf.remove(key)
            facts, server = Facts(environment, self._to_assume(key, wanted)), _start(wanted).servers[0]
        steps = [step for step in wanted.libraries if step not in facts.tried]
        if steps or not facts.stamps:
            request = _request("libraries", steps, facts, environment)
            server = _import_all(server, replace(request, assume=facts.assumed, before_pytest=serves_pytest))
            facts = self._keep(
                key, server, replace(facts, tried=facts.tried.union(steps)), environment, began
            )
        if serves_pytest:
            request = replace(_request("plugins", [""], facts, environment), args=list(wanted.args))
            if (answer := server.interpreter.extend(server, request, _LONGEST_IMPORT)) is None:
                raise ConnectionError("the server has died")
            if further := answer[1]:
                self._keep(key + _STARTED, further, replace(facts, args=wanted.args), environment, began)

    def _note_unread(self, key: str, facts: Facts, environment: Mapping[str, str]) -> Facts:
        """Searching the binaries for a name takes long, so it is done once."""
        if not facts.unread.issuperset(names := facts.changes(environment)):
            facts = replace(facts, unread=facts.unread.union(names))
            self._shelf.put(key, Item(marshal.dumps(vars(facts)), self._shelf.items[key].descriptors))
        return facts

    def _keep(
        self, key: str, server: Server, earlier: Facts, environment: dict[str, str], began: float
    ) -> Facts:
        with server.interpreter.connect(server) as channel:
            messages.send(channel, AskInputs())
            inputs = messages.receive(channel)
        facts = inputs and replace(earlier, labels=server.labels).with_inputs(inputs, environment, began)
        if not facts:
            raise (InterruptedError if inputs else ConnectionError)(
                "the server is outdated already, or has died"
            )
        descriptors = (server.requests.fileno(), server.interpreter.process.fileno())
        self._shelf.put(key, Item(marshal.dumps(vars(facts)), descriptors))
        return facts

    def _to_assume(self, key: str, wanted: Wanted) -> dict[str, str]:
        """A conftest may set a variable before or after it imports a library. If one guess misleads, try the other."""
        theirs = {name: value for name, value in wanted.set_variables.items() if name not in SLOT_VARIABLES}
        pytests = {name: value for name, value in theirs.items() if name.startswith("PYTEST_")}
        earlier = self._misleading.get(key)
        return pytests if earlier and earlier.assumed == theirs else theirs


def _has_coverage(boot: Boot) -> bool:
    """Then pytest needs another plugin of ours from its very start."""
    return bool(set(boot.instruments) - {"trace"})


def _start(wanted: Wanted) -> Interpreter:
    scratch = tempfile.mkdtemp(prefix="testrunner-kept-")  # its keeper removes it
    instruments = [name for name in wanted.boot.instruments if name == "trace"]
    boot = replace(
        wanted.boot, scratch=scratch, artifacts=scratch, interactive=False, instruments=instruments
    )
    return Interpreter.start(boot, wanted.cwd, wanted.environment, os.path.join(scratch, "log"))


def _request(kind: PreloadKind, steps: list[str], facts: Facts, environment: Mapping[str, str]) -> Extension:
    varying = [*JOB_VARIABLES, *SLOT_VARIABLES]
    return Extension(kind, steps, varying=varying, is_kept=True, changes=facts.changes(environment))


def _key(boot: Boot, cwd: Path, environment: Mapping[str, str]) -> str:
    """All that an interpreter has fixed before it imports anything."""
    names = ("HOME", "TMPDIR", "VIRTUAL_ENV")
    variables = sorted(
        each for each in environment.items() if each[0] in names or each[0].startswith(READ_AT_START)
    )
    return digest(ascii((boot.root, boot.serves, "trace" in boot.instruments, cwd, variables)).encode())


def _interpreter(item: Item, facts: Facts) -> Interpreter:
    requests, control = (socket.socket(fileno=os.dup(each)) for each in item.descriptors)
    return Interpreter(Process(control, lambda _: None), requests, facts.labels)


def _import_all(server: Server, request: Extension) -> Server:
    """The server that has taken as many of the request's steps as are safe."""
    pending, seen, hazards = list(request.steps), set(request.steps), Counter[str]()
    safe = (
        None  # after a refusal: how many steps came before it. They get a server, so as not to be lost again
    )
    while True:
        match server.interpreter.extend(server, replace(request, steps=pending[:safe]), _LONGEST_IMPORT):
            case None:
                raise ConnectionError("the server has died")
            case (loaded, None):
                hazards[package_of(pending[loaded.done])] += 1
                instead = [step for step in loaded.instead if step not in seen]
                seen.update(instead)
                rest = [*instead, *pending[loaded.done + 1 :]]
                pending[loaded.done :] = (s for s in rest if hazards[package_of(s)] < _MOST_PACKAGE_HAZARDS)
                safe = loaded.done or None
            case (loaded, Server() as server):
                pending, safe = pending[loaded.done :], None
                if not pending:
                    return server
