"""Noticing when the project's code asks whether the runner's limit on threads is in the environment.

Plain pytest sets no such variable, and some suites assert that. A case that asks and then fails runs again without it.
Code that takes `os.environ[name]` counts on the variable, so that is not asking.
"""

import os
from functools import cache
from itertools import takewhile

from testrunner.protocol import origins
from testrunner.protocol.requests import THREADS

was_asked_for = False  # since the present case began


@cache
def watch() -> None:
    """Each lookup encodes its key. A wrapper around the lookup would hide its caller from our other watches."""
    plain_encode = os.environ.encodekey

    def encode(name: str) -> str:
        global was_asked_for
        if name == THREADS and origins.project_is_calling():
            between = takewhile(lambda frame: origins.is_standard(frame.f_code.co_filename), origins.stack())
            was_asked_for |= any(frame.f_code.co_name in ("get", "__contains__") for frame in between)
        return plain_encode(name)

    os.environ.encodekey = encode
