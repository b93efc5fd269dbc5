"""Decoding our own JSON formats, whose `version` is checked before the rest is believed."""

from typing import TypeVar

import msgspec

from testrunner.errors import RunnerError, UsageError
from testrunner.model import Value

T = TypeVar("T", bound=Value)


class _Header(Value, frozen=True):
    version: int


def decode(
    data: bytes | str, kind: type[T], version: int, name: str, fix: str, error: type[RunnerError] = UsageError
) -> T:
    """`name` stands for the file in errors, and the sentence `fix` says what to do about a damaged one."""
    try:
        if (found := msgspec.json.decode(data, type=_Header).version) > version:
            raise error(f"{name} has format {found}, and this testrunner reads up to {version}. Upgrade it.")
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as cause:
        raise error(f"{name} is damaged: {cause}. {fix}") from cause
