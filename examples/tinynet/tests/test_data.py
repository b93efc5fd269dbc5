import torch
from tinynet.data import plane, share


def test_is_single_precision():
    assert plane(4)[0].dtype == torch.float32


def test_shares_hold_every_row_once():
    rows = torch.arange(10)
    assert sorted(torch.cat([share(rows, rank, 3) for rank in range(3)])) == list(rows)
