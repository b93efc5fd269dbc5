"""Finding the project's root, and reading `[tool.testrunner]` with its `TESTRUNNER_*` overrides."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from testrunner.errors import UsageError, suggestion
from testrunner.files import read_text
from testrunner.model import Framework, InitMethod, Isolation, Launch, Platform
from testrunner.project import durations, sizes
from testrunner.protocol.journal import Backend

Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]
VariableName = Annotated[str, Meta(pattern="^[^=\x00]+$")]


class Table(Struct, frozen=True, kw_only=True, rename="kebab"):
    """A TOML table, whose keys are written with hyphens."""


class Overrides(Table, frozen=True, kw_only=True):
    """The keys of a rule or of one of its variants. None leaves the earlier value."""

    framework: Framework | None = None
    serial: bool | None = None
    group: str | None = None
    isolation: Isolation | None = None
    split: bool | None = None
    batch: str | bool | None = None
    timeout: Seconds | None = None
    retries: Count | None = None
    cpus: Positive | None = None
    gpus: Annotated[float, Meta(ge=0, le=10_000)] | None = None
    memory: str | None = None
    env: dict[VariableName, str | int] | None = None
    args: tuple[str, ...] | None = None
    cwd: str | None = None
    tags: tuple[str, ...] | None = None
    skip_on: tuple[Platform, ...] | None = None
    inputs: tuple[str, ...] | None = None
    always_run: bool | None = None
    setup: tuple[str, ...] | None = None
    requires: tuple[str, ...] | None = None
    coverage: bool | None = None
    drop_args: tuple[str, ...] | None = None
    launch: Launch | None = None
    backends: tuple[Backend, ...] | None = None
    init_methods: Annotated[tuple[InitMethod, ...], Meta(min_length=1)] | None = None
    world_size: Positive | None = None

    def __post_init__(self) -> None:
        if self.gpus and self.gpus > 1 and self.gpus % 1:
            raise ValueError(
                f"gpus is a whole number, or a share of one device such as 0.25, not {self.gpus}"
            )
        _check_memory(self.memory)


class Rule(Overrides, frozen=True, kw_only=True):
    match: Annotated[tuple[str, ...], Meta(min_length=1)]
    variants: dict[str, Overrides] | None = None


class Config(Table, frozen=True, kw_only=True):
    store: str | None = None
    times_file: str = "stats/test-times.json"
    base: str | None = None
    history_branch: str | None = None
    history_key: str | None = None
    ignore_changes: tuple[str, ...] = ()
    jobs: Positive | None = None
    memory: str | None = None
    isolation: Isolation | None = None
    timeout: Seconds | None = None
    retries: Count | None = None
    split: bool | None = None
    keep_going: bool = False
    keep_warm: (
        Annotated[str, Meta(pattern=durations.PATTERN)] | Annotated[float, Meta(ge=0, le=1e9)] | None
    ) = None
    quarantine: str | None = None
    shard_cores: Positive | None = None
    cluster_env: tuple[str, ...] = ()
    cluster_wait: Seconds = 60.0
    rule: tuple[Rule, ...] = ()

    def __post_init__(self) -> None:
        _check_memory(self.memory)


def _check_memory(given: str | None) -> None:
    try:
        if given is not None:
            sizes.in_bytes(given)
    except ValueError as error:
        raise ValueError(f"memory: {error}") from None


# The files that make a folder pytest's root, in pytest's order, with the section that each needs.
_ROOT_MARKERS = {
    "pytest.toml": "",
    ".pytest.toml": "",
    "pytest.ini": "",
    ".pytest.ini": "",
    "pyproject.toml": r"^\s*\[+tool\.(pytest|testrunner)\b",
    "tox.ini": r"^\[pytest\]",
    "setup.cfg": r"^\[tool:pytest\]",
}


def find_root(start: Path) -> Path:
    """The nearest folder with pytest's or our configuration, else with a project file, else `start`."""
    folders = [start, *start.parents]
    for folder in folders:
        for name, section in _ROOT_MARKERS.items():
            path = folder / name
            if path.is_file() and re.search(section, path.read_text("utf-8-sig", "replace"), re.MULTILINE):
                return folder
    for name in ("pyproject.toml", "setup.py"):
        for folder in folders:
            if (folder / name).is_file():
                return folder
    return start


def load(root: Path, environ: Mapping[str, str]) -> Config:
    path = root / "pyproject.toml"
    table: Any = {}
    if path.is_file():
        try:
            table = tomllib.loads(read_text(path, "the configuration")).get("tool", {}).get("testrunner", {})
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise UsageError(f"{path} is not valid TOML: {error}. Correct that line.") from error
    try:
        config = msgspec.convert(table, Config)
    except msgspec.ValidationError as error:
        _reject_unknown_keys(table, path)
        raise UsageError(
            f"{path}: {_explain(error)}. See docs/reference/settings.md for each key."
        ) from error
    _reject_unknown_keys(table, path)
    return msgspec.structs.replace(config, **_from_environment(environ))


def _explain(error: msgspec.ValidationError) -> str:
    problem, _, place = str(error).partition(" - at `$")
    return f"tool.testrunner{place.rstrip('`')}: {problem.replace(' | null', '')}"


def _reject_unknown_keys(table: Any, path: Path, kind: type[Table] = Config) -> None:
    if not isinstance(table, dict):
        return
    known = list(kind.__struct_encode_fields__)
    for key, value in table.items():
        if key not in known:
            place = "[tool.testrunner]" if kind is Config else "[[tool.testrunner.rule]]"
            fix = suggestion(key, known) or f" The keys are: {', '.join(known)}."
            raise UsageError(f"{path}: unknown key {key!r} in {place}.{fix}")
        if key == "rule" and isinstance(value, list):
            for rule in value:
                _reject_unknown_keys(rule, path, Rule)
        elif key == "variants" and isinstance(value, dict):
            for variant in value.values():
                _reject_unknown_keys(variant, path, Overrides)


def _from_environment(environ: Mapping[str, str]) -> dict[str, Any]:
    values = {}
    for field in msgspec.structs.fields(Config):
        name = f"TESTRUNNER_{field.name.upper()}"
        if field.name != "rule" and (text := environ.get(name)):
            try:
                value = text.split(",") if field.default == () else text
                values[field.name] = getattr(
                    msgspec.convert({field.encode_name: value}, Config, strict=False), field.name
                )
            except msgspec.ValidationError as error:
                problem = str(error).partition(" - at `$")[0].replace(" | null", "")
                raise UsageError(f"{name}={text!r}: {problem}. Correct or unset it.") from error
    return values
