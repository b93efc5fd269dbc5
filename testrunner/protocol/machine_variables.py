"""The variables that describe a machine or one run of CI, and so differ where the tests' results do not."""

import re

_NAMES = re.compile(
    r"PATH|(LD_LIBRARY_|PYTHON)PATH|HOME|USER|USERNAME|LOGNAME|HOSTNAME|SHELL|SHLVL|(OLD)?PWD|_|CI"
    r"|TERM\w*|COLORTERM|COLUMNS|LINES|DISPLAY|TMPDIR|TEMP|TMP|VIRTUAL_ENV"
    r"|(XDG_|SSH_|CONDA_|GITHUB_|RUNNER_|ACTIONS_|CI_|CIRCLE|BUILDKITE|SLURM_|TESTRUNNER_|PYTEST_)\w*"
)


def describes_the_machine(name: str) -> bool:
    return bool(_NAMES.fullmatch(name))
