"""Reading the list of cases that run, but cannot fail the run."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from testrunner.errors import UsageError
from testrunner.files import read_text
from testrunner.worker.cases import lies_under

_PYTORCH_NAME = re.compile(r"(\S+) \((?:\w+\.)*(\w+)\)")
_PYTORCH_PLATFORMS = {"win": "windows", "mac": "macos"}


def load(path: Path | None, platforms: Sequence[str]) -> Callable[[str], bool]:
    """Whether a case is quarantined: by a node id or glob on a line, or by PyTorch's JSON."""
    text = read_text(path, "the quarantine file") if path else ""
    if text.lstrip().startswith("{"):
        names = _pytorch_names(text, path, platforms)
        return lambda case: case.partition("::")[2] in names
    lines = [line.strip() for line in text.splitlines()]
    ids = {_tidy(line) for line in lines if line and not line.startswith("#")}
    globs = [
        re.escape(name).replace(r"\*", ".*").replace(r"\?", ".") for name in ids if "*" in name or "?" in name
    ]
    matches = re.compile("|".join(globs) or "(?!)", re.DOTALL).fullmatch
    return lambda case: (
        bool(ids) and (lies_under(case, ids) or bool(matches(case) or matches(case.partition("::")[0])))
    )


def _tidy(line: str) -> str:
    path, separator, name = re.sub(r"\s+# [^\]]*$", "", line).partition("::")
    return path.replace("\\", "/").removeprefix("./") + separator + name


def _pytorch_names(text: str, path: Path | None, platforms: Sequence[str]) -> set[str]:
    try:
        table = msgspec.json.decode(text, type=dict[str, tuple[str | int, str, list[str]]])
    except msgspec.DecodeError as error:
        shape = '{"test (__main__.Class)": [issue, url, [platforms]]}'
        raise UsageError(f"the quarantine file {path} is damaged: {error}. Expected {shape}.") from error
    names = set()
    for key, (_, _, where) in table.items():
        here = not where or any(_PYTORCH_PLATFORMS.get(name, name) in platforms for name in where)
        if here and (match := _PYTORCH_NAME.match(key.strip())):
            names.add(f"{match[2]}::{match[1]}")
    return names
