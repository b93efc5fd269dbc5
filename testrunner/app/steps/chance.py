"""Drawing the seeds of a run's jobs, or taking those that a rerun command gives."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from testrunner.app.options import Options
from testrunner.model import Job, Seeds


def new_seed() -> int:
    return int.from_bytes(os.urandom(4)) % 999_999_999 + 1


def seeded(jobs: Sequence[Job], options: Options, hash_seed: int) -> tuple[Job, ...]:
    given = options.run_seed[1] if options.run_seed else None
    return tuple(
        replace(
            job,
            seeds=Seeds(
                hash_seed, new_seed() if given is None else given, options.shuffle, given is not None
            ),
            after=options.run_after,
        )
        for job in jobs
    )
