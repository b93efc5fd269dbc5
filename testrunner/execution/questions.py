"""Asking a test process for the project's modules and torch's backends, as the runner imports neither."""

from typing import Literal

from msgspec.structs import replace

from testrunner.errors import ExitCode, RunnerError, UsageError
from testrunner.execution import gpus
from testrunner.execution.attempt import launch_modes, rendezvous
from testrunner.execution.attempt.supervisor import Supervisor
from testrunner.execution.host import Host
from testrunner.execution.recipes import Invocation
from testrunner.execution.tasks import Stop
from testrunner.model import Hardware, Settings
from testrunner.protocol.clipping import clipped_file
from testrunner.protocol.journal import Survey, TorchSupport
from testrunner.protocol.requests import Order


def survey(host: Host, invocation: Invocation, *, has_scripts: bool = False) -> Survey:
    """Have pytest list the modules. With `has_scripts`, a failure is retried without the `--` arguments."""
    answer, failure = _ask(host, "survey", invocation.defaults, invocation)
    if not isinstance(answer, Survey) and has_scripts and invocation.passthrough:
        flags = tuple(argument.partition("=")[0] for argument in invocation.passthrough)
        answer, failure = _ask(host, "survey", replace(invocation.defaults, drop_args=flags), invocation)
    if not isinstance(answer, Survey):
        raise UsageError(
            f"pytest cannot start here. `python -m pytest --collect-only` will fail too:\n{failure}"
        )
    return answer


def hardware(host: Host, invocation: Invocation) -> Hardware:
    answer, failure = _ask(host, "probe", invocation.defaults, invocation)
    if not isinstance(answer, TorchSupport):
        raise RunnerError(f"cannot ask torch for its backends and GPUs:\n{failure}")
    unavailable = dict(answer.unavailable)
    if not rendezvous.find_program(rendezvous.mpiexec_name()):
        unavailable["mpiexec"] = f"{rendezvous.mpiexec_name()} is not on PATH"
    return Hardware(gpus.visible_gpus(answer.gpus, host.environ), unavailable)


def _ask(
    host: Host, kind: Literal["survey", "probe"], settings: Settings, invocation: Invocation
) -> tuple[Survey | TorchSupport | None, str]:
    """Return the answer, or None and the process's output. Falls back from a fork to a fresh interpreter."""
    recipe = host.recipe(settings, invocation)
    fork = host.servers.fork_for(recipe) if launch_modes.may_fork(settings) else None
    while True:
        with host.scratch.folder() as folder:
            supervisor = host.carry_out(
                Order(kind, folder), invocation.timed(settings), recipe, fork, lambda _: None, Stop()
            )
            if not supervisor.must_restart:
                return _answer(supervisor)
        fork = None


def _answer(supervisor: Supervisor) -> tuple[Survey | TorchSupport | None, str]:
    state = supervisor.states[0]
    if not state.finished:
        words = [f"{result.reason}\n{result.detail}\n{result.output}" for result in supervisor.conclude("")]
        return None, "\n".join(words).strip()
    if state.answer is None or state.finished.status not in (0, 1, 2, ExitCode.NO_TESTS):
        return None, clipped_file(state.files.log).strip()
    if isinstance(state.answer, Survey):
        return state.answer._replace(imports=state.finished.imports), ""
    return state.answer, ""
