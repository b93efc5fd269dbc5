"""What a trace depends on besides the checkout: environment variables, and how the job was run."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import cache

import msgspec

from testrunner.impact.traces.stored_form import Outline
from testrunner.masking import Masker
from testrunner.model import Job
from testrunner.project.file_tree import digest

_OFF = {"", "0", "false", "no", "off"}
_CAPITALS = re.compile(r"\.([^\Wa-z]+) ")


def switches(outlines: Iterable[Outline]) -> dict[str, bool]:
    """Whether each set environment variable that the code names is on. Its value is never stored."""
    spelled = set(_CAPITALS.findall(" ".join([*(part.uses for parts in outlines for part in parts), ""])))
    return {
        name: value.lower() not in _OFF
        for name, value in sorted(os.environ.items())
        if name.isupper() and name in spelled
    }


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
