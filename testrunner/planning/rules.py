"""Applying the configuration's rules to a module, which gives one `Settings` for each of its variants."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import asdict

from testrunner.model import Settings
from testrunner.project import sizes
from testrunner.project.config import Overrides, Rule

_ADDED_UP = ("tags", "inputs")
_LONGEST_TIMEOUT = 1e9  # TOML has `inf`, but JSON does not, so a record or plan with it could not be read


def variants(
    rules: Sequence[Rule], defaults: Mapping[str, Any], forced: Mapping[str, Any]
) -> Iterator[tuple[str, Settings]]:
    """Yield each variant's name and settings. `rules` override `defaults`, and `forced` overrides both."""
    values = dict(defaults)
    named: Mapping[str, Overrides] = {}
    for rule in rules:
        values = _apply(values, rule, batch_name=rule.match[0])
        named = named if rule.variants is None else rule.variants
    for name, overrides in named.items() or [("", Overrides())]:
        merged = {**_apply(values, overrides, batch_name=name), **forced}
        if merged.get("timeout", 0) > _LONGEST_TIMEOUT:
            merged["timeout"] = _LONGEST_TIMEOUT
        merged["own_process"] = merged.get("isolation") == "fork"
        backends = merged.pop("backends", ())
        methods = merged.pop("init_methods", ("env",))
        for backend in dict.fromkeys(backends or (None,)):
            for method in dict.fromkeys(methods if backend else methods[:1]):
                words = (name, backend, method if backend and method != "env" else "")
                yield "-".join(filter(None, words)), Settings(**merged, backend=backend, init_method=method)


def _apply(values: Mapping[str, Any], overrides: Overrides, batch_name: str) -> dict[str, Any]:
    given = {k: v for k, v in asdict(overrides).items() if v is not None and k not in ("match", "variants")}
    if "env" in given:
        given["env"] = {**values.get("env", {}), **{name: str(value) for name, value in given["env"].items()}}
    for key in given.keys() & _ADDED_UP:
        given[key] = tuple(dict.fromkeys((*values.get(key, ()), *given[key])))
    if "memory" in given:
        given["memory"] = sizes.in_bytes(given["memory"])
    if "gpus" in given and not given["gpus"] % 1:
        given["gpus"] = int(given["gpus"])
    if isinstance(given.get("batch"), bool):
        given["batch"] = batch_name if given["batch"] else ""
    return {**values, **given}
