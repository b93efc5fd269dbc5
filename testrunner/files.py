"""Reading users' files with clear errors, writing files atomically, and making safe file names."""

import os
import re
import sys
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from glob import escape
from pathlib import Path
from typing import TextIO, TypeVar

import msgspec

from testrunner.errors import RunnerError, UsageError
from testrunner.janitor import Janitor

T = TypeVar("T")
MAX_INPUT_BYTES = 256 * 2**20
_SLOW_TO_WRITE = 2**20  # bytes; a smaller file is written faster than a Janitor could start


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


def read_cache(path: Path, kind: type[T], decode: Callable[..., T] = msgspec.json.decode) -> T | None:
    """The decoded content of a cache file, or None if it is missing, oversized or damaged."""
    try:
        return decode(read_bytes(path, "the cache"), type=kind) if path.is_file() else None
    except (RunnerError, OSError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError):
        return None


def write_cache(path: Path, value: object, encode: Callable[[object], bytes] = msgspec.json.encode) -> None:
    """Write a cache file. Errors, such as a path in `value` that is not UTF-8, are ignored."""
    with suppress(RunnerError, UnicodeError):
        write_atomically(path, encode(value))


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file so that no reader sees half of it. A link, device or pipe is written to, not replaced."""
    try:
        if stream := _standard_stream(path):
            stream.flush()
            stream.buffer.write(data)
            stream.flush()
        elif path.exists() and not path.is_file():
            path.write_bytes(data)
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        error.filename = str(path)
        raise RunnerError(f"cannot write {path}: {error.strerror}.") from error


def write_input(path: Path, data: bytes) -> None:
    """Write a file that a later command will read. Raises if it is too large for `read_bytes`."""
    if len(data) > MAX_INPUT_BYTES:
        raise RunnerError(f"{path} would be over the limit of {MAX_INPUT_BYTES // 2**20} MiB.")
    write_atomically(path, data)


def is_stored(path: Path) -> bool:
    """Whether `path` is an existing regular file, other than our own standard output or error."""
    return path.is_file() and not _standard_stream(path)


def remove_output(path: Path) -> None:
    """Remove an earlier command's output file and its temporary files. Links and devices are left alone."""
    target = Path(os.path.realpath(path))
    if is_stored(path):
        target.unlink()
    for draft in target.parent.glob(f".{escape(target.name)}.????????.tmp"):
        draft.unlink(missing_ok=True)


def _standard_stream(path: Path) -> TextIO | None:
    """Our stdout or stderr, if `path` is the same file. /dev/stdout may be a log that we must not replace."""
    for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return stream
    return None


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        if len(data) > _SLOW_TO_WRITE:
            cleanup.callback(Janitor(draft).dismiss)
        cleanup.callback(draft.unlink, missing_ok=True)
        draft.write_bytes(data)
        with suppress(OSError):  # there is no earlier file, or this file system has no modes
            draft.chmod(path.stat().st_mode)
        draft.replace(path)


def slug(name: str) -> str:
    """A file name that resembles `name`, is valid everywhere, and differs for different names."""
    return (
        f"{re.sub(r'[^A-Za-z0-9_.@-]+', '-', name)[-100:].lstrip('.-')}-{zlib.crc32(os.fsencode(name)):08x}"
    )
