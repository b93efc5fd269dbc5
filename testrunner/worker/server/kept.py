"""What a server does that outlives its run: it says what it depends on, and stands in for new interpreters."""

import os
import socket
import sys

from testrunner import system
from testrunner.protocol import file_search, messages, origins
from testrunner.protocol.requests import WHOLE_ENVIRONMENT, Inputs, Loaded, Relaunch
from testrunner.worker import keeper, secret_watch
from testrunner.worker.observe.instruments import Instruments
from testrunner.worker.server.import_events import ReadEnvironment
from testrunner.worker.server.preload import Preloaded


def inputs(preloaded: Preloaded) -> Inputs:
    records = preloaded.modules.records.values()
    files = {origins.file_in(each) for each in (*sys.modules.values(), *(r.module for r in records))}
    files |= preloaded.inputs.opened
    written = (name for name, _ in os.environ.items() ^ preloaded.first_environment.items())
    variables, binaries = (
        {*preloaded.inputs.variables, *written},
        {each for each in system.binaries() if not origins.is_standard(each) and origins.is_library(each)},
    )
    for event in (event for record in records for event in record.events):
        if isinstance(event, ReadEnvironment):
            variables.update([WHOLE_ENVIRONMENT] if event.binaries is None else ())
            binaries.update(event.binaries or ())
    return Inputs(
        sorted(filter(os.path.isabs, files | system.binaries())),
        sorted(preloaded.inputs.looked_for),
        sorted(variables),
        sorted(binaries),
        sys.path,
    )


def relaunch(
    channel: socket.socket, request: Relaunch, instruments: Instruments, preloaded: Preloaded
) -> socket.socket:
    """Become a keeper and the first server below it. Returns, in that server, the socket for its requests."""
    with channel:
        *streams, control, requests = socket.recv_fds(channel, 1, 5)[1] or os._exit(0)
        messages.send(channel, Loaded())
    os.setsid()
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    boot, connection = request.boot, socket.socket(fileno=requests)
    connection.set_inheritable(False)
    keeper.fork_kept(socket.socket(fileno=control), boot.scratch, connection)
    sys.stdout.reconfigure(line_buffering=sys.stdout.isatty())  # type: ignore[union-attr]
    secret_watch.report_to(
        boot.scratch, boot.root, {**os.environ, **{k: v or "" for k, v in request.changes.items()}}
    )
    file_search.scratch = boot.scratch
    preloaded.change_variables(request.changes)
    os.chdir(request.cwd)  # a folder of that name may have taken the place of the server's
    instruments.reboot(boot)
    preloaded.modules.hide()
    return connection
