"""The wording of the reasons for running a job, and how likely each reason makes a failure.

A plan stores only the text of a reason, so `likelihood` parses that text to order the jobs.
"""

import re
from enum import StrEnum

LINK = " -> "


class Ground(StrEnum):
    """The first words of a reason, ordered from the most likely to fail to the least likely."""

    OWN = "its own file changed"
    RAN = "it ran changed code"
    NEW = "it has no pass that still holds"
    READ = "it depends on a changed file"
    VARIABLE = "an environment variable has changed"
    USES = "it uses a changed name"
    LOADS = "it loads changed code"
    IMPORTS = "its imports reach a change"
    UNSURE = "nothing shows that it is unaffected"
    CANARY = "it checks that a changed module still imports"
    ALWAYS = "a rule says always-run"
    EVERYTHING = "everything runs"
    AUDIT = "--audit runs it, though selection would skip it"

    def because(self, *chain: str) -> str:
        """The full reason: these words, then the steps from the change to the job, joined by arrows."""
        return f"{self}: {LINK.join(chain)}" if chain else str(self)


def likelihood(reason: str, job: str = "") -> float:
    """A score for ordering jobs: higher for an earlier `Ground` and, within one, for a shorter chain.

    It is also higher for a job that is named after the changed file, as test_nn.py is after nn.py.
    """
    changed = re.search(r"(\w+)\.py\b", reason)
    is_namesake = bool(changed and re.search(rf"[/_]{changed[1].lstrip('_')}(_test)?\.py", f"/{job}"))
    for rank, ground in enumerate(reversed(Ground)):
        if reason.startswith(ground):
            return rank + 1 / (2 + reason.count(LINK)) + 0.4 * is_namesake
    return 0.0
