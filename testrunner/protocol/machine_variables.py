"""Kinds of environment variables that are known by their names."""

import re

# Prefixes of variables that native code reads at start-up. Other values need another interpreter.
READ_AT_START = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "NPY_", "ATEN_", "TORCH_"),
    *("PYTORCH_", "CUDA_", "HIP_", "TF_", "XLA_", "GLOG_", "LD_", "PYTHON", "LANG", "LC_", "TZ"),
    *("MALLOC_", "GLIBC_", "COV"),
)
SET_BY_THE_SHELL = frozenset({"_", "PWD", "OLDPWD", "SHLVL"})
# These describe a machine or one run of CI, and so differ where the tests' results do not.
_NAMES = re.compile(
    r"PATH|(LD_LIBRARY_|PYTHON)PATH|HOME|USER|USERNAME|LOGNAME|HOSTNAME|SHELL|SHLVL|(OLD)?PWD|_|CI"
    r"|TERM\w*|COLORTERM|COLUMNS|LINES|DISPLAY|TMPDIR|TEMP|TMP|VIRTUAL_ENV"
    r"|(XDG_|SSH_|CONDA_|GITHUB_|RUNNER_|ACTIONS_|CI_|CIRCLE|BUILDKITE|SLURM_|TESTRUNNER_|PYTEST_)\w*"
)


def describes_the_machine(name: str) -> bool:
    return bool(_NAMES.fullmatch(name))
