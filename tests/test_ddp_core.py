"""The wrapper's main job: the mean gradient, dense and sparse."""

from ranks import on_ranks
from reference import Tagger, Twins, net_loss, small_net, tagger_loss


@on_ranks(1, 2, 3, 5)
def test_dense_gradients_are_the_mean(me):
    Twins(me, small_net(), bucket_cap_mb=0.0001).train(net_loss)


@on_ranks(1, 2, 3, 5)
def test_sparse_gradients_are_the_mean(me):
    Twins(me, Tagger()).train(tagger_loss)
