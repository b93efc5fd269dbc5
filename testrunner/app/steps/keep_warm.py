"""Starting, prolonging or ending the project's daemon, as --keep-warm says."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from testrunner.app.options import Options
from testrunner.app.workspace import Workspace
from testrunner.execution.daemon import client
from testrunner.project import durations

if TYPE_CHECKING:
    from testrunner.execution.daemon.server import Visit


def arrange(
    workspace: Workspace, options: Options, arguments: Sequence[str], visit: "Visit | None"
) -> client.Call | None:
    """Returns the call if a new daemon has taken the command on."""
    given, root = workspace.config.keep_warm, str(workspace.root.resolve())
    if given is None or options.outcome or not (visit or client.is_possible(arguments)):
        return None  # `watch` has a daemon of its own
    if not (idle := durations.seconds(given)):
        for name in client.names_of_any(root):
            client.end(name)
    elif visit:
        visit.shelf.set_idle(idle)
    elif client.start(name := client.name_for(root), idle):
        return client.call(name, arguments, is_new=True)
    else:
        workspace.warn(f"No server is kept, since {client.folder()} cannot be made as a private folder.")
    return None
