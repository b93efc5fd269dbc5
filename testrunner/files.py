"""Files and their names: reading what users hand us, writing ours whole, and matching paths."""

import os
import re
import sys
import zlib
from pathlib import Path

from testrunner.errors import RunnerError, UsageError

MAX_INPUT_BYTES = 256 * 2**20


def read_bytes(path: Path, what: str) -> bytes:
    """Read a user's file, or standard input for `-`. `what` names it in errors, as in "the --times file"."""
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as stream:
            data = stream.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {what} {path}: {error.strerror}. Check the path.") from error
    if len(data) > MAX_INPUT_BYTES:
        raise UsageError(f"{what} {path} is over the limit of {MAX_INPUT_BYTES // 2**20} MiB.")
    return data


def read_text(path: Path, what: str) -> str:
    try:
        return read_bytes(path, what).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{what} {path} is not UTF-8 text. Save it as UTF-8.") from error


def write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise RunnerError(f"cannot write {path}: {error.strerror}.") from error


def slug(name: str) -> str:
    """A file name that resembles `name`, is valid everywhere, and differs for different names."""
    return (
        f"{re.sub(r'[^A-Za-z0-9_.@-]+', '-', name)[-100:].lstrip('.-')}-{zlib.crc32(os.fsencode(name)):08x}"
    )


def glob_pattern(glob: str) -> re.Pattern[str]:
    """`*` and `?` stay within a folder, `**` crosses folders, and a folder stands for all that is in it."""
    parts = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    tokens = re.findall(r"\*\*/?|\[[^]/]+\]|.", glob.rstrip("/"))
    pieces = (
        t.replace("[!", "[^").replace("\\", "\\\\")
        if len(t) > 2 and t[0] == "["
        else parts.get(t, re.escape(t))
        for t in tokens
    )
    try:
        return re.compile("".join(pieces) + "(?:/.*)?")
    except re.error as error:
        raise UsageError(f"{glob!r} is not a valid glob: {error.msg}. Correct its brackets.") from error
