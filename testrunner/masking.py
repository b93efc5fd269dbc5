"""Hiding secrets in the values that a run shows and stores.

Everything that a test process sends back, and each record and plan, passes through `Masker.value`. It masks
every string except the fields in `_NAMES`, so a new field is masked by default.
Case ids need no masking on the way: test processes put placeholders into them (protocol/secret_values.py).
"""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec
from msgspec.structs import replace

from testrunner.protocol import secret_values
from testrunner.record import CaseResult
from testrunner.redaction import Redactor

T = TypeVar("T")

# Fields that identify modules, cases, jobs and runs. Masking would break them, as a password like `postgres`
# may be part of one (tests/postgres/test_db.py). The results in `cases` were masked as they arrived.
_NAMES = frozenset(
    {"id", "name", "case", "cases", "run", "ranked", "digest", "select", "deselect", "rerun", "piece"}
    | {"deselected", "module", "variant", "batch", "batched", "unlisted", "scope", "worker", "borrowed"}
    | {"plan", "commit", "branch", "history_key"}
)
_LOG_PATHS = ("Attempt", "logs")


class Masker:
    def __init__(
        self, variables: Mapping[str, str], arguments: Sequence[str] = (), scratch: Path | None = None
    ) -> None:
        """With a host's `scratch` folder, also mask the secrets that tests on that host set as they run."""
        self._secrets: secret_values.Secrets = {}
        self._values: dict[str, set[str]] = {}  # placeholder name -> the secrets that it may stand for
        self._redact = Redactor()
        self._announced = str(scratch / secret_values.ANNOUNCED) if scratch else ""
        self._read = 0
        self._lock = Lock()
        self.learn(variables, arguments)

    def learn(self, variables: Mapping[str, str], arguments: Sequence[str] = ()) -> None:
        with self._lock:
            self._add(secret_values.find(variables, arguments))

    def _add(self, found: secret_values.Secrets) -> None:
        self._redact.add(secret for secret in found if secret not in self._secrets)
        for secret, name in found.items():
            self._secrets.setdefault(secret, name)
            self._values.setdefault(name, set()).add(secret)

    def _read_announced(self) -> None:
        try:
            if os.path.getsize(self._announced) == self._read:
                return
        except FileNotFoundError:
            return
        with open(self._announced, "rb") as stream:
            stream.seek(self._read)
            lines, newline, _ = stream.read().rpartition(b"\n")
        self._read += len(lines + newline)
        for line in set(lines.splitlines()):
            with suppress(ValueError):  # an empty line, or one that a full disk cut short
                self._add(secret_values.find(dict([json.loads(line)])))

    def value(self, value: T) -> T:
        """Return a string, or a copy of a container or struct, with every secret in it masked."""
        with self._lock:
            self._read_announced()
            return self._masked(value) if self._secrets else value

    def _masked(self, value: Any) -> Any:
        if type(value) is str:
            return self._redact(value) if value else value
        if isinstance(value, tuple) and (names := getattr(value, "_fields", None)):
            pairs = zip(names, value, strict=True)
            return type(value)(*(each if name in _NAMES else self._masked(each) for name, each in pairs))
        if isinstance(value, tuple | list):
            return type(value)(map(self._masked, value))
        if isinstance(value, dict):
            return {key: self._masked(each) for key, each in value.items()}
        if not isinstance(value, msgspec.Struct) or _is_plain_pass(value):
            return value
        texts = {name: getattr(value, name) for name in _maskable_fields(type(value))}
        return replace(value, **{name: self._masked(each) for name, each in texts.items() if each})

    def ids(self, ids: Iterable[str]) -> list[str]:
        """Replace the secrets in case ids with placeholders, as a test process does for its own ids."""
        with self._lock:
            return secret_values.hide_in_ids(ids, self._secrets)

    def with_placeholders(self, text: str) -> str:
        with self._lock:
            return secret_values.with_placeholders([text], self._secrets)[0]

    def pytest_ids(self, case: str) -> list[str]:
        """The ids that pytest may have given a case, with the secrets put back. Never display these."""
        ids = [case]
        with self._lock:
            for name in set(secret_values.PLACEHOLDER.findall(case)) & self._values.keys():
                every = {each for secret in self._values[name] for each in secret_values.spellings(secret)}
                ids = [partial.replace(f"${{{name}}}", each) for partial in ids for each in every]
        return ids


def _is_plain_pass(value: object) -> bool:
    """Whether this is a case result without any text. Skipping those matters in a run of a million cases."""
    return isinstance(value, CaseResult) and not (
        value.reason or value.detail or value.output or value.ranks or value.earlier or value.properties
    )


@cache
def _maskable_fields(kind: type[msgspec.Struct]) -> list[str]:
    return [
        field.name
        for field in msgspec.structs.fields(kind)
        if field.name not in _NAMES
        and (kind.__name__, field.name) != _LOG_PATHS
        and not _is_choice(field.type)
    ]


def _is_choice(annotation: object) -> bool:
    """Whether a field's type has a `Literal`. Masking such a value would make the record undecodable."""
    return get_origin(annotation) is Literal or any(map(_is_choice, get_args(annotation)))
