from torch import Tensor, nn


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(width, width), nn.Tanh())

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + self.inner(inputs)


def regressor(features: int, width: int = 16) -> nn.Module:
    return nn.Sequential(nn.Linear(features, width), Residual(width), nn.Linear(width, 1))
