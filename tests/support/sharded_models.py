"""A small model under FSDP2, and the one process that it must equal."""

import copy
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ranks import assert_same_on_all_ranks
from reference import batch

# Odd, so that shards are padded, and large enough for a policy to compress them.
WIDTH = 67


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, WIDTH)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2))
        self.spare = nn.Linear(WIDTH, WIDTH)
        # It has fewer rows than there are shards.
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x, blocks=(0, 1), uses_spare=False):
        x = self.first(x)
        for number in blocks:
            x = self.blocks[number](x)
        return self.head(self.spare(x) if uses_spare else x).float().sin().mean()


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])


def new_net():
    torch.manual_seed(0)
    return Net()


def shard(*shape, net=None, how=fully_shard, **options):
    net = new_net() if net is None else copy.deepcopy(net)
    for module in [*net.blocks, net]:
        how(module, mesh=mesh_of(*shape), **options)
    return net


def whole(tensors):
    return [None if each is None else each.full_tensor() for each in tensors]


def gradients(model):
    return whole(each.grad for each in model.parameters())


def backward(model, number, **inputs):
    model(batch(dist.get_rank(), number), **inputs).backward()


def backward_alone(net, number, inputs_of=lambda rank: {}):
    ranks = range(dist.get_world_size())
    (sum(net(batch(rank, number), **inputs_of(rank)) for rank in ranks) / len(ranks)).backward()


def train(model, numbers, one_pass=backward):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number in numbers:
        optimizer.zero_grad()
        one_pass(model, number)
        optimizer.step()
    return model


def assert_same_weights(model, net, **tolerances):
    torch.testing.assert_close(whole(model.parameters()), [*net.parameters()], **tolerances)


def assert_replicas_equal(model):
    """Bit for bit."""
    replicas = next(model.parameters()).device_mesh.get_group(0)
    assert_same_on_all_ranks([each.to_local() for each in model.parameters()], replicas)
