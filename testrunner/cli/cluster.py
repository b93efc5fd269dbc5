"""`--cluster`: reaching a Dask scheduler, and saying what its workers must have and do."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager

from testrunner.cli.discovery import Found
from testrunner.cli.options import Options
from testrunner.cli.workspace import Workspace
from testrunner.errors import RunnerError, UsageError, missing_extra
from testrunner.execution.cluster import likeness
from testrunner.execution.cluster.messages import Invitation
from testrunner.execution.host import Host
from testrunner.execution.preloads import Preloads
from testrunner.execution.tasks import Executor

_ADDRESS = re.compile(r"(?:(?:tcp|tls)://)?(?:[\w.-]+|\[[0-9a-fA-F:.]+\]):(\d{1,5})")
_LONGEST_CONNECT = 30.0


@contextmanager
def connect(workspace: Workspace, options: Options, host: Host, found: Found) -> Iterator[Executor]:
    address, patience = options.cluster or "", workspace.config.cluster_wait
    if not (match := _ADDRESS.fullmatch(address)) or not 0 < int(match[1]) < 2**16:
        raise UsageError(f"--cluster {address!r} is no address. Give tcp://HOST:PORT or tls://HOST:PORT.")
    host.wind_down()  # no test runs here
    invitation = _invitation(workspace, options, host, found)
    try:
        from testrunner.execution.cluster.executor import Cluster
    except ModuleNotFoundError as error:
        raise missing_extra("--cluster", "cluster", "distributed") from error
    # Each thing that Dask would log or warn of reaches the user as one error or refusal of ours.
    logging.disable()
    warnings.filterwarnings("ignore", module="distributed")

    def say(text: str) -> None:
        print(text, file=sys.stderr)

    with closing(Cluster(address, patience, invitation, host.artifacts, say)) as cluster:
        try:
            cluster.connect(min(patience, _LONGEST_CONNECT))
        except Exception as error:  # Dask has no base class for these
            cause = str(error.__cause__ or error).rstrip(".") or "it does not answer"
            raise RunnerError(
                f"cannot reach a Dask scheduler at {address}: {cause}. Check that it runs there, "
                "and that the address and Dask's TLS settings (distributed.comm.tls) match its own."
            ) from error
        yield cluster


def _invitation(workspace: Workspace, options: Options, host: Host, found: Found) -> Invitation:
    for name in options.cluster_env:
        if name not in os.environ:
            name = name.partition("=")[0]
            raise UsageError(
                f"--cluster-env takes the names of variables that are set. Export {name}, and name it."
            )
    forwarded = [name for name in (*workspace.config.cluster_env, *options.cluster_env) if name in os.environ]
    modules = tuple(dict.fromkeys(module for job in found.selection.jobs for module in job.modules))
    preloads = Preloads(workspace.root, found.sources, found.survey)
    for module in modules:
        preloads.needs(module)  # reads every source that a worker will ask about
    given = (options.report_dir, options.junit_xml, options.plan, options.times, options.determine_from)
    return Invitation(
        original=likeness.describe(workspace.root, modules, [path for path in given if path]),
        env={name: os.fsencode(os.environ[name]) for name in forwarded},
        invocation=host.invocation,
        defaults=host.defaults,
        sources=dict(found.sources),
        selected=modules,
        jobs=(),
    )
