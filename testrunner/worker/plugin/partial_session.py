"""Ending a session that ran only some of a module's cases, so that no plugin takes them for all of them."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import pytest

from testrunner.protocol.unmocked import real

# syrupy matches snapshots to cases without their parameters. Even after a proper deselection it would find
# those of `test_x[2]` unused where only `test_x[1]` ran, and then delete them or fail the session.
# By the end of the session it has already queued what --snapshot-update is to write.
_NOTHING_IS_UNUSED = {
    "update_snapshots": False,
    "warn_unused_snapshots": True,
    "disable_unused_snapshots": True,
}


def excuse_the_rest(config: pytest.Config) -> None:
    if hasattr(config.option, "warn_unused_snapshots"):
        vars(config.option).update(_NOTHING_IS_UNUSED)


@contextmanager
def taking_turns(module: str) -> Iterator[None]:
    """Let one process of a split module end at a time, since plugins then rewrite that module's files.

    The lock is on the module itself, which also reaches the shards that share a checkout.
    """
    with ExitStack() as held:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):  # some network file systems lock only what is open for writing
                descriptor = real.open(module, os.O_RDONLY)
                held.callback(real.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a child may have inherited it
        yield
