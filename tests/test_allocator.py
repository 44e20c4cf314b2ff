"""A step in the steady state takes no fresh pages for its gradients."""

import resource
import statistics

import torch
from torch import nn

import bucketline
from ranks import on_ranks


@on_ranks(3)
def test_autograds_gradients_are_not_faulted_in_again_in_each_step(me):
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16)))
    wrapped, faults = bucketline.DistributedDataParallel(model, bucketing="size-cap"), []
    for _ in range(16):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        wrapped.zero_grad()
        wrapped(torch.ones(4, 1024)).sum().backward()
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    assert statistics.median(faults[8:]) < model[0].weight.nbytes / resource.getpagesize() / 2
