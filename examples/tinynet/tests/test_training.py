import pytest
import torch
import torch.distributed
from tinynet.data import plane, share
from tinynet.model import regressor
from tinynet.training import fit


def test_learns_a_plane():
    torch.manual_seed(0)
    losses = fit(regressor(2), *plane(128))
    assert losses[-1] < losses[0] / 20


@pytest.mark.distributed(world_size=2, backends=["gloo", "nccl"])
def test_ranks_keep_equal_weights(dist):
    torch.manual_seed(0)
    model = regressor(2).to(dist.device)
    fit(model, *(share(rows, dist.rank, dist.world_size).to(dist.device) for rows in plane(64)), steps=5)

    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    of_rank_0 = weights.clone()
    torch.distributed.broadcast(of_rank_0, src=0)
    assert torch.equal(weights, of_rank_0)
