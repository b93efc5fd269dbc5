"""What a trace depends on besides the checkout: environment variables, and how the job was run."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import msgspec

from testrunner.impact.outlines.parts import Outline, Role
from testrunner.masking import Masker
from testrunner.model import Job
from testrunner.project.file_tree import digest


def variable_patterns(outline: bytes) -> Iterator[str]:
    """Globs for the variables that fit the fields of a class of settings. Its library takes them from a copy."""
    parts = msgspec.json.decode(outline, type=Outline) if b'Settings"' in outline else ()
    classes = {part.name for part in parts if any(base.endswith("Settings") for base in part.bases)}
    for part in parts:
        if part.role is Role.STATEMENT and classes.intersection(part.owner[-1:]):
            for field in (*part.names, *filter(str.isupper, part.uses.attributes)):
                yield from (f"*_{field.upper()}", f"*_{field.upper()}__*")


def trace_ids(jobs: Iterable[Job], arguments: Sequence[str]) -> dict[str, str]:
    """Map each job's key to its trace id, which has a digest of the settings that affect what it runs."""
    # Cached, because most jobs have the same arguments and variables.
    masker = cache(lambda given, env: Masker({**os.environ, **dict(env)}, given))
    ids = {}
    for job in jobs:
        rules = job.settings
        # Secrets are hidden: a digest could reveal a weak password, and a new token must not change the id.
        given = (*rules.args, *arguments, *" ".join(rules.setup).split())
        hidden = masker(given, tuple(rules.env.items())).with_placeholders
        env = {name: hidden(value) for name, value in rules.env.items()}
        args, setup, told = ([*map(hidden, texts)] for texts in (rules.args, rules.setup, arguments))
        how = (rules.framework, env, args, rules.cwd, setup, rules.drop_args, rules.gpus)
        ranks = (rules.launch, rules.backend, rules.init_method, rules.world_size)
        ids[job.key] = (
            f"{job.key} {digest(msgspec.json.encode((job.modules, how, ranks, told), order='sorted'))[:8]}"
        )
    return ids
