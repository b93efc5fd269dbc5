"""Files that look like test modules, for where asking pytest would be too slow or would run the project's code."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

_USUAL_NAME = re.compile(r"test_.*\.py|.*_test\.py")
_IGNORED = ("__pycache__", "build", "dist", "node_modules", "venv")


def under(start: Path, most_folders: int) -> Iterator[Path]:
    if start.is_file():
        yield start
    for folder, folders, files in islice(os.walk(start), most_folders):
        if "pyvenv.cfg" in files and Path(folder) != start:
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in _IGNORED)
        yield from (Path(folder, name) for name in sorted(filter(_USUAL_NAME.fullmatch, files)))
