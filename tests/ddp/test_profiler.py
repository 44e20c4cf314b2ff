"""What `torch.profiler` shows of a step."""

import torch

import bucketline
from launched import documented
from ranks import cases_on_ranks

NAME = "bucketline::reduce Linear"


@cases_on_ranks(3)
class TestEvents:
    def test_the_manuals_code_shows_the_reduction(me):
        exec(documented("The profiler"), names := {})
        assert [event.count for event in names["profile"].key_averages() if event.key == NAME] == [1]

    def test_each_synchronised_backward_has_one_event(me):
        model = bucketline.DistributedDataParallel(torch.nn.Linear(2, 2))
        with torch.profiler.profile() as profile:
            with model.no_sync():
                model(torch.ones(2)).sum().backward()
            model(torch.ones(2)).sum().backward()
        assert [event.name for event in profile.events()].count(NAME) == 1
