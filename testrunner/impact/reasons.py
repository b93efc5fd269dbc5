"""How a reason for running a job is worded, and what its wording says about the chance of a failure.

A plan keeps only the words, so the order of starting is read back from them.
"""

from enum import StrEnum

LINK = " -> "


class Ground(StrEnum):
    """The opening of a reason, from the likeliest to fail to the least likely."""

    OWN = "its own file changed"
    RAN = "it ran changed code"
    READ = "it depends on a changed file"
    USES = "it uses a changed name"
    LOADS = "it loads changed code"
    IMPORTS = "its imports reach a change"
    CANARY = "it checks that a changed module still imports"
    ALWAYS = "a rule says always-run"
    EVERYTHING = "everything runs"
    AUDIT = "--audit runs it, though selection would skip it"

    def because(self, *chain: str) -> str:
        """A reason whose chain leads from the change to the job."""
        return f"{self}: {LINK.join(chain)}" if chain else str(self)


def likelihood(reason: str) -> float:
    """Higher for a stronger ground and, on equal grounds, for a shorter chain."""
    for rank, ground in enumerate(reversed(Ground)):
        if reason.startswith(ground):
            return rank + 1 / (2 + reason.count(LINK))
    return 0.0
