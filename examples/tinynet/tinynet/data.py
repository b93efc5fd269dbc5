import torch
from torch import Tensor


def plane(count: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Points, and their heights on the plane z = 2x - y."""
    points = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
    return points, points @ torch.tensor([[2.0], [-1.0]])


def share(rows: Tensor, rank: int, world_size: int) -> Tensor:
    return rows[rank::world_size]
