"""Asking a test process what the runner does not find out itself, since it imports neither the project nor torch."""

import dataclasses
import re

from msgspec.structs import replace

from testrunner.errors import ExitCode, RunnerError, UnknownOption, UsageError
from testrunner.execution.attempt import launch_modes, rendezvous
from testrunner.execution.attempt.supervisor import Supervisor
from testrunner.execution.host import Host
from testrunner.execution.recipes import Invocation
from testrunner.execution.resources.gpu_variables import visible_gpus
from testrunner.model import Hardware, Settings
from testrunner.protocol.clipping import clipped_file
from testrunner.protocol.journal import AnswerEntry, Positionals, Survey, TorchSupport
from testrunner.protocol.requests import Order


def survey(host: Host, invocation: Invocation, *, has_scripts: bool = False) -> Survey:
    """Have pytest list the modules, for a command that runs no test here.

    The project's hooks first take the session for a worker's, so that they leave their services alone.
    """
    failure = ""
    for settings in settings_to_try(invocation, has_scripts=has_scripts):
        for as_worker in (True, False):
            answer, failure = _ask(host, Order("survey", "", as_worker=as_worker), settings, invocation)
            if isinstance(answer, Survey):
                return answer
    raise cannot_start(failure)


def settings_to_try(invocation: Invocation, *, has_scripts: bool) -> list[Settings]:
    """Where the project has scripts, the passed-through arguments may be meant for them alone."""
    flags = tuple(argument.partition("=")[0] for argument in invocation.passthrough[invocation.typed :])
    return [
        invocation.defaults,
        *[replace(invocation.defaults, drop_args=flags)] * bool(has_scripts and flags),
    ]


def cannot_start(failure: str) -> UsageError:
    if found := re.search(r"error: unrecognized arguments: (-[^\s=]*)", failure):
        return UnknownOption(found[1])
    if found := re.search(
        r"(?m)^\S+: error: (.*)|\AERROR: (?!usage:)(.*)", failure
    ):  # pytest refuses its arguments
        return UsageError(f"pytest: {found[1] or found[2]}")
    return UsageError(
        f"pytest cannot start here. `python -m pytest --collect-only` will fail too:\n{failure}"
    )


def positionals(host: Host, invocation: Invocation) -> tuple[str, ...] | None:
    """Those of the passed-through arguments that pytest takes for tests. None if pytest refuses them."""
    answer, _ = _ask(host, Order("positionals", ""), invocation.defaults, invocation)
    return answer.arguments if isinstance(answer, Positionals) else None


def hardware(host: Host, invocation: Invocation) -> Hardware:
    if preloader := host.servers.find(host.recipe(invocation.defaults, invocation)):
        preloader.await_library("torch")
    answer, failure = _ask(host, Order("probe", ""), invocation.defaults, invocation)
    if not isinstance(answer, TorchSupport):
        raise RunnerError(f"cannot ask torch for its backends and GPUs:\n{failure}")
    unavailable = dict(answer.unavailable)
    if not rendezvous.find_program(rendezvous.mpiexec_name()):
        unavailable["mpiexec"] = f"{rendezvous.mpiexec_name()} is not on PATH"
    return Hardware(visible_gpus(answer.gpus, host.environ) or host.devices.names, unavailable)


def _ask(
    host: Host, order: Order, settings: Settings, invocation: Invocation
) -> tuple[AnswerEntry | None, str]:
    """Return the answer, or None and the process's output. Falls back from a fork to a fresh interpreter."""
    recipe = host.recipe(settings, invocation)
    fork = host.servers.fork_for(recipe) if launch_modes.may_fork(settings) else None
    while True:
        with host.scratch.folder() as folder:
            supervisor = host.start(
                dataclasses.replace(order, folder=folder), invocation.timed(settings), recipe, fork
            )
            host.watch(supervisor, fork)
            state = supervisor.states[0]
            if state.answer and state.finished and state.finished.status in (0, ExitCode.NO_TESTS):
                return state.answer, ""
            if not supervisor.must_restart:
                return None, last_words(supervisor)
        fork = None


def last_words(supervisor: Supervisor) -> str:
    """What a process that gave no answer printed, and how it ended."""
    state = supervisor.states[0]
    if state.finished:
        return clipped_file(state.files.log).strip()
    faults = supervisor.conclude("")
    return "\n".join(f"{each.reason}\n{each.detail}\n{each.output}" for each in faults).strip()
