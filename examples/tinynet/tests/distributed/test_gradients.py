"""Runs whole on each rank, as under `torchrun -m pytest`."""

import os

import pytest
import torch
import torch.distributed
from tinynet.data import plane, share
from tinynet.model import regressor
from tinynet.training import backward

pytestmark = pytest.mark.skipif("RANK" not in os.environ, reason="needs ranks")


def gradients(inputs, targets):
    torch.manual_seed(0)
    model = regressor(2)
    backward(model, inputs, targets)
    return [parameter.grad for parameter in model.parameters()]


def test_average_equals_the_whole_batch():
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    alone = gradients(*plane(32))

    torch.distributed.init_process_group(
        os.environ["BACKEND"], os.environ["INIT_METHOD"], rank=rank, world_size=world_size
    )
    together = gradients(*(share(rows, rank, world_size) for rows in plane(32)))
    torch.distributed.destroy_process_group()
    torch.testing.assert_close(together, alone)
