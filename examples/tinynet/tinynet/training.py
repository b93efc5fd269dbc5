import torch
import torch.distributed
from torch import Tensor, nn


def backward(model: nn.Module, inputs: Tensor, targets: Tensor) -> float:
    """Fill in the gradients, averaged over the ranks where there are several. Returns this rank's loss."""
    model.zero_grad()
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    if torch.distributed.is_initialized():
        for parameter in model.parameters():
            torch.distributed.all_reduce(parameter.grad)
            parameter.grad /= torch.distributed.get_world_size()
    return loss.item()


def fit(model: nn.Module, inputs: Tensor, targets: Tensor, steps: int = 100) -> list[float]:
    losses = []
    for _ in range(steps):
        losses.append(backward(model, inputs, targets))
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.05 * parameter.grad
    return losses
