"""A server freezes its objects, and the garbage collector then overlooks them. This hides that from a job.

Asking for objects or their holders unfreezes them all. `gc.collect` does not, since that would make each call a
hundred times slower. Instead, a job starts again unfrozen if a case fails after the project has called it.
"""

import gc
import sys
from functools import wraps
from typing import Any

from testrunner.protocol import origins
from testrunner.protocol.requests import FREEZING
from testrunner.worker.server.hidden_modules import HiddenModules

# These are audit events. A wrapper around the functions would show the collector the frame of their caller.
LISTING_EVENTS = {"gc.get_objects", "gc.get_referrers"}


def watch(modules: HiddenModules) -> None:
    collect = gc.collect

    @wraps(collect)
    def watched(*args: Any, **keywords: Any) -> int:
        if modules.is_frozen and not origins.is_library(sys._getframe(1).f_code.co_filename):
            modules.doubt = modules.doubt or (
                FREEZING,
                "a case failed after it had asked the garbage collector",
            )
        return collect(*args, **keywords)

    gc.collect = watched
