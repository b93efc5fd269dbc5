"""Asking the project's own torch, in a process that then ends, for its backends and GPUs."""

import os
import sys

from testrunner.protocol.clipping import first_line
from testrunner.protocol.journal import TorchSupport
from testrunner.worker.job_process import JobProcess


def run(job: JobProcess) -> int:
    gpus, unavailable = 0, {}
    if os.getcwd() not in sys.path:  # as under `python -m pytest`: the project may be torch itself
        sys.path.insert(0, os.getcwd())
    try:
        import torch
        import torch.distributed as distributed
    except Exception as error:
        reason = f"torch cannot be imported: {type(error).__name__}: {first_line(str(error))}"
        unavailable = dict.fromkeys(("torch", "gloo", "nccl", "mpi"), reason)
    else:
        gpus = torch.cuda.device_count()
        for backend in ("gloo", "nccl", "mpi"):
            if not (distributed.is_available() and getattr(distributed, f"is_{backend}_available")()):
                unavailable[backend] = f"torch {torch.__version__} was built without {backend}"
    job.journal.write(TorchSupport(gpus, unavailable))
    return 0
