"""What a trace is valid for beyond the checkout: the installed packages, the environment, and how the job was run."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec

from testrunner.impact.traces.stored_form import Outline
from testrunner.masking import Masker
from testrunner.model import Job
from testrunner.project.file_tree import digest

_OFF = {"", "0", "false", "no", "off"}
_CAPITALS = re.compile(r"\.([^\Wa-z]+) ")


def packages(top: Path) -> str:
    """A digest of the interpreter's version and each installed package's, read without importing any."""
    found = set()
    for folder in filter(os.path.isdir, sys.path):
        if not Path(folder).resolve().is_relative_to(top) or "-packages" in folder:
            for name in os.listdir(folder):
                if (
                    name.endswith((".dist-info", ".egg-info"))
                    and (origin := _origin(Path(folder, name), top)) is not None
                ):
                    found.add(name + origin)
    return digest(repr((sys.version_info[:3], sorted(found))).encode())


def _origin(metadata: Path, top: Path) -> str | None:
    """The commit of a package from version control. None for the project's own, which the trace covers."""
    with suppress(OSError, ValueError, KeyError):
        source = msgspec.json.decode((metadata / "direct_url.json").read_bytes())
        if f"{source['url']}/".startswith(f"{top.as_uri()}/"):
            return None
        return str(source["vcs_info"]["commit_id"])
    return ""


def switches(outlines: Iterable[Outline]) -> dict[str, bool]:
    """For each variable that is set and that this code spells, whether it is on. No value is kept."""
    spelled = set(_CAPITALS.findall(" ".join([*(part.uses for parts in outlines for part in parts), ""])))
    return {
        name: value.lower() not in _OFF
        for name, value in sorted(os.environ.items())
        if name.isupper() and name in spelled
    }


@lru_cache(maxsize=64)
def _masker(arguments: tuple[str, ...], env: tuple[tuple[str, str], ...]) -> Masker:
    """Most jobs of a project have the same rules."""
    return Masker({**os.environ, **dict(env)}, arguments)


def trace_id(job: Job, arguments: Sequence[str]) -> str:
    """Traces of one job are kept apart by all that can change which cases it has, or what they run."""
    rules = job.settings
    # A weak password could be guessed from a digest, and a new token does not make another test of it.
    given = [*rules.args, *arguments, *" ".join(rules.setup).split()]
    hidden = _masker(tuple(given), tuple(rules.env.items())).with_placeholders
    env = {name: hidden(value) for name, value in rules.env.items()}
    args, setup, arguments = ([*map(hidden, texts)] for texts in (rules.args, rules.setup, arguments))
    how = (rules.framework, env, args, rules.cwd, setup, rules.drop_args, rules.gpus)
    ranks = (rules.launch, rules.backend, rules.init_method, rules.world_size)
    return (
        f"{job.key} {digest(msgspec.json.encode((job.modules, how, ranks, arguments), order='sorted'))[:8]}"
    )
