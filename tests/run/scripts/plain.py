"""A script for PyTorch's wrapper, which it reaches in each way that scripts do."""

import pickle

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel.distributed import DistributedDataParallel as DDP


class Forwarding(DDP):
    def __init__(self, module, note):
        DDP.__init__(self, module, bucket_cap_mb=1)
        self.note = note


def train(wrap):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(dist.get_rank())
    for inputs in torch.randn(3, 5, 6):
        optimizer.zero_grad()
        loss = model(inputs).sin().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model


losses = []
models = [train(wrap) for wrap in (DDP, lambda module: Forwarding(module, "mine"), replicate, fully_shard)]
assert type(models[0]) is nn.parallel.DistributedDataParallel and isinstance(models[0], DDP)
assert type(models[1]) is Forwarding and pickle.loads(pickle.dumps(models[0])).module[0].in_features == 6
on_mesh = DDP(nn.Linear(2, 2), device_mesh=init_device_mesh("cpu", (3,)))
assert isinstance(on_mesh, nn.parallel.DistributedDataParallel)
