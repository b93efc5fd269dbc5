"""Decoding our own JSON formats. The `version` field is checked first, so a newer file gets a clear error."""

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
    """Decode JSON as `kind`. Errors call the file `name`, and add the sentence `fix` if it is damaged."""
    try:
        if (found := msgspec.json.decode(data, type=_Header).version) > version:
            raise error(f"{name} has format {found}, and this testrunner reads up to {version}. Upgrade it.")
        return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as cause:
        raise error(f"{name} is damaged: {cause}. {fix}") from cause
