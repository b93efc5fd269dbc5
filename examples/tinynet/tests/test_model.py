import pytest
import torch
from tinynet.model import Residual, regressor


@pytest.mark.parametrize("batch", [1, 7, 64])
def test_gives_one_value_for_each_row(batch):
    assert regressor(3)(torch.zeros(batch, 3)).shape == (batch, 1)


def test_residual_gradient_matches_finite_differences():
    inputs = torch.randn(2, 4, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(Residual(4).double(), inputs)
