"""Telling the project's own code from the standard library and installed packages."""

import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
RUNNER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_standard(path: str) -> bool:
    return path.startswith(("<", RUNNER)) or (path.startswith(STANDARD_LIBRARY) and "-packages" not in path)


def is_library(path: str) -> bool:
    return is_standard(path) or f"-packages{os.sep}" in path


def is_pytests(path: str) -> bool:
    return f"{os.sep}_pytest{os.sep}" in path


def repository_top(root: str) -> str:
    """The nearest folder with a `.git`, or else the project's root. Traces hold paths from there."""
    top = root = os.path.realpath(root)
    while not os.path.exists(os.path.join(top, ".git")) and os.path.dirname(top) != top:
        top = os.path.dirname(top)
    return root if os.path.dirname(top) == top else top


def namespace_of(module: object) -> dict[str, Any]:
    """Return a module's `__dict__` without making a lazy module load."""
    try:
        namespace = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return {}
    return namespace if type(namespace) is dict else {}


def file_in(module: object) -> str:
    path = namespace_of(module).get("__file__")
    return path if isinstance(path, str) else "<unknown>"


def file_of(name: str) -> str:
    """Where an imported module came from."""
    return file_in(sys.modules.get(name))


def stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def importing() -> Iterator[FrameType]:
    """The top-level code of the modules being imported right now, innermost first."""
    for frame in stack():
        if frame.f_code.co_name == "<module>" and not frame.f_code.co_filename.startswith("<"):
            yield frame


def project_is_importing() -> bool:
    """Whether the innermost module that is being imported is the project's."""
    frame = next(importing(), None)
    return frame is not None and not is_library(frame.f_code.co_filename)


def project_is_calling() -> bool:
    """Whether the nearest caller outside the standard library is the project's code."""
    paths = (frame.f_code.co_filename for frame in stack())
    return not is_library(next((path for path in paths if not is_standard(path)), "<none>"))
