"""Which cases PyTorch's list of disabled tests names."""

import json
from pathlib import Path

from testrunner.app.steps import quarantine


def test_a_disabled_test_covers_its_copies_for_each_device_and_dtype():
    names = ["test_y (__main__.TestX)", "test_z (__main__.TestXCUDA)", "test_w_cpu_int8 (__main__.TestXCPU)"]
    listed = quarantine._by_json(json.dumps({name: [1, "", []] for name in names}), Path("q.json"), ["linux"])
    covered = [
        "TestX::test_y",
        "TestX::test_y_bfloat16",
        "TestXCPU::test_y_cpu",
        "TestXCPU::test_y_cpu_float32",
        "TestXCUDA::test_y_cuda_float8_e4m3fn_bool",
        "TestXCUDA::test_z_cuda_complex64",
        "TestXCPU::test_w_cpu_int8",
    ]
    others = [
        "TestX::test_y_cpu",
        "TestXY::test_y",
        "TestXCPU::test_y_backward_cpu_float32",
        "TestXCPU::test_z_cpu_float32",
        "TestXCPU::test_w_cpu_int16",
        "test_y",
    ]
    assert [name for name in covered + others if listed(f"test_a.py::{name}")] == covered
