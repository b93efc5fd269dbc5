"""Reading the list of cases that run, but cannot fail the run."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from testrunner import files
from testrunner.app.options import Options
from testrunner.app.workspace import Workspace
from testrunner.errors import UsageError
from testrunner.files import read_text
from testrunner.masking import Masker
from testrunner.protocol.case_ids import lies_under, module_of

_PYTORCH_NAME = re.compile(r"(\S+) \((?:\w+\.)*(\w+)\)")
_DEVICE = "CPU|CUDA|HPU|LAZY|META|MPS|MTIA|NPU|PRIVATEUSE1|XLA|XPU"
_DTYPE = r"bool|(?:b?float|complex|q?u?int)\d+(?:_e\dm\d[a-z]*)?"
# PyTorch copies TestX::test_y for each device and dtype, as TestXCPU::test_y_cpu_float32.
_PYTORCH_COPY = re.compile(rf"(\w+?)({_DEVICE})?::(\w+?)(?:_(?i:\2))?(?:_(?:{_DTYPE}))*")
_PYTORCH_PLATFORMS = {"win": "windows", "mac": "macos"}
_GLOB_PARTS = {"[": "[[]", r"\*": "[*]", r"\?": "[?]"}  # an id is no path, and its brackets are literal


def load(workspace: Workspace, options: Options, masker: Masker) -> Callable[[str], bool]:
    """Return a test for whether a case is quarantined. The file has ids and globs, or PyTorch's JSON."""
    configured = workspace.config.quarantine
    if not (path := options.quarantine or (configured and workspace.root / configured)):
        return lambda _: False
    text = read_text(path, "the quarantine file")
    listed = (
        _by_json(text, path, workspace.platforms) if is_json(text) else _by_lines(text, path, workspace.warn)
    )
    # The file may say `test[hunter2]` where the id, with its secret masked, is `test[${PASSWORD}]`.
    return lambda case: listed(case) or ("${" in case and any(map(listed, masker.pytest_ids(case))))


def is_json(text: str) -> bool:
    """Whether any line starts a JSON object. JSON below a comment, if read as ids, would match nothing."""
    return bool(re.search(r'(?m)^[ \t]*\{[ \t]*(["}]|\r?$)', text))


def line_for(case: str) -> str:
    """The line that quarantines this case. Its own `*` and `?` must not match other cases."""
    path, separator, name = case.partition("::")
    line = path + separator + re.sub(r"[*?]", r"\\\g<0>", name)
    # A line cannot hold a control character or start with #, so the glob ? stands in for those.
    return "".join(letter if letter.isprintable() else "?" for letter in re.sub(r"^[#\s]|\s$", "?", line))


def _by_json(text: str, path: Path, platforms: Sequence[str]) -> Callable[[str], bool]:
    names = _pytorch_names(text, path, platforms)
    return lambda case: not names.isdisjoint(_with_originals(case.partition("::")[2]))


def _with_originals(name: str) -> list[str]:
    """A case's `Class::test`, and the names under which PyTorch disables all copies of that test."""
    if not (copy := _PYTORCH_COPY.fullmatch(name)):
        return [name]
    suite, device, test = copy.groups("")
    return [name, f"{suite}::{name.partition('::')[2]}", f"{suite}::{test}", f"{suite}{device}::{test}"]


def _by_lines(text: str, path: Path, warn: Callable[[str], None]) -> Callable[[str], bool]:
    lines = [line.strip() for line in text.splitlines()]
    ids = {_tidy(line) for line in lines if line and not line.startswith("#")}
    # A *** in an id is a masked secret. As a glob, it would quarantine all of the function's cases.
    masked = {name for name in ids if "***" in name.partition("[")[2]}
    for name in sorted(masked):
        warn(f"{path} has *** in {name}, which is no glob. Write the id that a run shows, or one *.")
    globs = [_pattern(name) for name in ids - masked if "*" in name or "?" in name]
    matches = re.compile("|".join(globs) or "(?!)").match
    return lambda case: lies_under(case, ids) or bool(matches(case) or matches(module_of(case)))


def _pattern(glob: str) -> str:
    return fnmatch.translate(re.sub(r"\\[*?]|\[", lambda part: _GLOB_PARTS[part[0]], glob))


def _tidy(line: str) -> str:
    path, separator, name = re.sub(r"\s+# [^\]]*$", "", line).partition("::")
    return path.replace("\\", "/").removeprefix("./") + separator + name


def _pytorch_names(text: str, path: Path, platforms: Sequence[str]) -> set[str]:
    try:
        table = msgspec.json.decode(text, type=dict[str, tuple[str | int, str, list[str]]])
    except (ValueError, RecursionError) as error:
        shape = '{"test (__main__.Class)": [issue, url, [platforms]]}'
        raise UsageError(f"the quarantine file {path} is damaged: {error}. Expected {shape}.") from error
    names = set()
    for key, (_, _, where) in table.items():
        here = not where or any(_PYTORCH_PLATFORMS.get(name, name) in platforms for name in where)
        if here and (match := _PYTORCH_NAME.match(key.strip())):
            names.add(f"{match[2]}::{match[1]}")
    return names


def extend(path: Path, cases: list[str]) -> int:
    """Append the cases that the file lacks, and keep all that it holds. Returns how many were new."""
    text = files.read_text(path, "the quarantine file") if files.is_stored(path) else ""
    if is_json(text):
        raise UsageError(f"{path} is JSON, and --write-quarantine adds lines. Give a text file.")
    entries = set(map(line_for, cases))
    new = sorted(entries - {line.strip() for line in text.splitlines()})
    if new or not text:
        added = ["# Flaky cases, found by `testrunner stats flaky`", *new, ""]
        separator = "\n" if text and not text.endswith("\n") else ""
        ending = "\r\n" if "\r\n" in text else "\n"
        files.write_atomically(path, (text + separator + ending.join(added)).encode())
    return len(new)
