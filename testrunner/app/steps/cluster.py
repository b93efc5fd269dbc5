"""`--cluster`: reaching a Dask scheduler, and saying what its workers must have and do."""

import gc
import importlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager

from testrunner.app.options import Options
from testrunner.app.steps.discovery import Discovered
from testrunner.app.workspace import Workspace
from testrunner.errors import RunnerError, UsageError, missing_extra
from testrunner.execution.cluster import environment_check
from testrunner.execution.cluster.messages import Invitation
from testrunner.execution.tasks import Executor

_ADDRESS = re.compile(r"(?:(?:tcp|tls)://)?(?:[\w.-]+|\[[0-9a-fA-F:.]+\]):(\d{1,5})")
_LONGEST_CONNECT = 30.0


def check(options: Options) -> None:
    """Refuse bad flags, and import Dask while this machine's pytest is starting."""
    if not (match := _ADDRESS.fullmatch(options.cluster or "")) or not 0 < int(match[1]) < 2**16:
        raise UsageError(
            f"--cluster {options.cluster!r} is no address. Give tcp://HOST:PORT or tls://HOST:PORT."
        )
    for name in options.cluster_env:
        if name not in os.environ:
            name = name.partition("=")[0]
            raise UsageError(
                f"--cluster-env takes the names of variables that are set. Export {name}, and name it."
            )
    gc.disable()  # the import makes little garbage, and collecting takes a fifth of its time
    try:
        importlib.import_module("distributed")
    except ModuleNotFoundError as error:
        raise missing_extra("--cluster", "cluster", "distributed") from error
    finally:
        gc.freeze()
        gc.enable()
    # Silence Dask. We report the same problems ourselves, as an error or as a refused worker.
    logging.disable()
    warnings.filterwarnings("ignore", module="distributed")


@contextmanager
def connect(workspace: Workspace, options: Options, found: Discovered) -> Iterator[Executor]:
    from testrunner.execution.cluster.executor import Cluster

    address, patience = options.cluster or "", workspace.config.cluster_wait
    invitation = _invitation(workspace, options, found)

    def say(text: str) -> None:
        print(text, file=sys.stderr)

    with closing(Cluster(address, patience, invitation, found.local, say)) as cluster:
        try:
            cluster.connect(min(patience, _LONGEST_CONNECT))
        except Exception as error:  # Dask has no base class for these
            cause = str(error.__cause__ or error).rstrip(".") or "it does not answer"
            raise RunnerError(
                f"cannot reach a Dask scheduler at {address}: {cause}. Check that it runs there, "
                "and that the address and Dask's TLS settings (distributed.comm.tls) match its own."
            ) from error
        yield cluster


def _invitation(workspace: Workspace, options: Options, found: Discovered) -> Invitation:
    forwarded = [name for name in (*workspace.config.cluster_env, *options.cluster_env) if name in os.environ]
    modules = tuple(dict.fromkeys(module for job in found.selection.jobs for module in job.modules))
    for job in found.selection.jobs:
        found.local.hints.needs(job)  # reads every source that a worker will ask about
    outputs = [*options.paths, *workspace.outputs]
    return Invitation(
        original=environment_check.describe(workspace.root, modules, outputs),
        env={name: os.fsencode(os.environ[name]) for name in forwarded},
        invocation=found.local.invocation,
        sources=dict(found.sources),
        lazy_imports={module: dict(found.local.hints.learned(module)) for module in modules},
        modules=modules,
        jobs=(),
    )
