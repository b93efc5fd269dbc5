"""Noticing when the project's code asks for the thread limit that the runner has put in the environment.

Plain pytest sets no such variable, and some suites assert that. A case that asks and then fails runs again without it.
"""

import os
from functools import cache, wraps
from typing import Any

from testrunner.protocol import origins
from testrunner.protocol.requests import THREADS

was_read = False  # since the present case began


@cache
def watch() -> None:
    kind: Any = type(os.environ)
    plain_getitem = kind.__getitem__

    @wraps(plain_getitem)
    def getitem(self: object, name: str | bytes) -> Any:
        global was_read
        __tracebackhide__ = True
        # Python interns a name that is spelled in code. A copy of the whole environment decodes each name anew.
        if name is THREADS and origins.project_is_calling():
            was_read = True
        return plain_getitem(self, name)

    kind.__getitem__ = getitem
