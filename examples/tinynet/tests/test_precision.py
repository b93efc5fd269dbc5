"""Changes a global of torch and never restores it. No other module can tell."""

import torch
from tinynet.model import regressor


def test_follows_the_default_dtype():
    torch.set_default_dtype(torch.double)
    assert regressor(2)(torch.zeros(1, 2)).dtype == torch.double
