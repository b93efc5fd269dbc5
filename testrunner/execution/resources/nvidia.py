"""This machine's NVIDIA GPUs and the processes on them, as nvidia-ml-py shows them. It never starts CUDA."""

import os
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

from testrunner import system
from testrunner.execution.resources.gpu_variables import named_gpus


class DeviceState(NamedTuple):
    free: int  # bytes
    processes: dict[int, int]  # bytes, by process id


class Devices:
    def __init__(self, environ: Mapping[str, str]) -> None:
        """There are none without nvidia-ml-py or a driver, and where the visible GPUs are not all of one model."""
        self._handles: dict[str, Any] = {}  # by the name that CUDA_VISIBLE_DEVICES has for each
        if named_gpus(environ) != () and find_spec("pynvml"):
            import pynvml

            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._handles = _visible(pynvml, environ)
        self.names = tuple(self._handles)

    def look(self) -> dict[str, DeviceState]:
        """A device that does not answer is left out."""
        found = {}
        for name, handle in self._handles.items():
            import pynvml

            with suppress(pynvml.NVMLError):
                processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
                used = {each.pid: each.usedGpuMemory or 0 for each in processes}
                found[name] = DeviceState(pynvml.nvmlDeviceGetMemoryInfo(handle).free, used)
        return found


def _visible(nvml: Any, environ: Mapping[str, str]) -> dict[str, Any]:
    handles = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
    models = list(map(nvml.nvmlDeviceGetName, handles))
    # CUDA numbers the fastest devices first, and NVML goes by the bus. They agree among equal devices.
    numbers_agree = len(set(models)) == 1 or environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    uuids, numbers = list(map(nvml.nvmlDeviceGetUUID, handles)), tuple(map(str, range(len(handles))))
    indexes = {}
    for name in named_gpus(environ) or numbers:
        fitting = [
            index
            for index, uuid in enumerate(uuids)
            if uuid.startswith(name) or (numbers_agree and name == numbers[index])
        ]
        if len(fitting) != 1:
            return {}
        indexes[name] = fitting[0]
    is_one_model = len({models[index] for index in indexes.values()}) == 1
    return {name: handles[index] for name, index in indexes.items() if is_one_model}


def has_driver_open(pid: int) -> bool:
    """True once the process has started CUDA, if only to count the devices."""
    return "/dev/nvidia-uvm" in system.descriptors(pid).values()


def is_hidden(pid: int) -> bool:
    """In a container, some drivers give the process ids of the host."""
    return not os.path.exists(f"/proc/{pid}")
