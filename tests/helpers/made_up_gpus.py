"""A stand-in for nvidia-ml-py. A process uses a device by writing its bytes to `gpus/INDEX-PID`."""

FILES = {
    "../site-packages/pynvml.py": """
        import os, pathlib, types

        FOLDER, SIZE = pathlib.Path(__file__).parents[1] / "gpus", 10 * 2**30
        MODELS = os.environ.get("MODELS", "A,A").split(",")

        class NVMLError(Exception):
            pass

        def nvmlInit():
            if MODELS == ["no driver"]:
                raise NVMLError

        nvmlDeviceGetCount = MODELS.__len__
        nvmlDeviceGetHandleByIndex = int
        nvmlDeviceGetName = MODELS.__getitem__
        nvmlDeviceGetUUID = "GPU-{}f0a".format

        def nvmlDeviceGetComputeRunningProcesses(index):
            used = {int(each.name[2:]): int(each.read_text() or 0) for each in FOLDER.glob(f"{index}-*")}
            living = (pid for pid in used if os.path.exists(f"/proc/{pid}"))
            return [types.SimpleNamespace(pid=pid, usedGpuMemory=used[pid]) for pid in living]

        def nvmlDeviceGetMemoryInfo(index):
            used = sum(each.usedGpuMemory for each in nvmlDeviceGetComputeRunningProcesses(index))
            return types.SimpleNamespace(free=SIZE - used)
    """,
    "../gpus/.keep": "",
    "gpu.py": """
        import json, os, pathlib, time

        def work(name, gigabytes=0, seconds=0.3):
            '''Use the first visible device, and note when and where.'''
            start, visible = time.monotonic(), os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
            if gigabytes:
                pathlib.Path(f"../gpus/{visible[0]}-{os.getpid()}").write_text(str(gigabytes * 2**30))
            time.sleep(seconds)
            pathlib.Path(f"{name}.json").write_text(json.dumps([start, time.monotonic(), visible]))
    """,
}


def using(gigabytes, seconds=0.6):
    return f"import gpu\ndef test_it():\n    gpu.work(__name__, {gigabytes}, {seconds})\n"
