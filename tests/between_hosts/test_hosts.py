"""Training and collectives on several hosts, and what they put on the network."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bucketline
from bucketline._backend.carrier import TorchCarrier
from hosts import make_site, needs_namespaces, run_on_hosts, tcp_sockets
from ranks import CUSTOM_TOP_K, assert_same_on_all_ranks, run_ranks, seeded
from reference import ONE_EACH, Tagger, Twins, net_loss, small_net, tagger_loss, wide_net

# Unequal, and not in the order of the ranks.
UNEVEN = [0, 1, 0, 2, 1, 0]


def gradients(me, dtype, **options):
    torch.manual_seed(0)
    model = bucketline.DistributedDataParallel(wide_net().to(dtype), **options)
    for _ in range(2):
        model.zero_grad()
        model(torch.randn(5, 6, generator=seeded(me.rank)).to(dtype)).float().sin().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


def test_training_on_uneven_hosts():
    def on_rank(me):
        twins = Twins(me, Tagger()).train(tagger_loss)
        assert [each["rank"] for each in twins.wrapped.timings(last=1)[0]["ranks"]] == list(range(me.size))
        for top_k in ("top-k", CUSTOM_TOP_K):
            Twins(me, wide_net(), reduction=bucketline.Policy(top_k, fraction=1.0)).train(net_loss, steps=2)
        whole, apart = (gradients(me, torch.bfloat16, bucket_cap_mb=cap) for cap in (25, ONE_EACH))
        assert all(map(torch.equal, whole, apart))
        assert_same_on_all_ranks(whole)

    run_on_hosts(on_rank, UNEVEN)


def test_messages_and_subgroups_cross_hosts():
    def on_rank(me):
        def letter(sender, receiver):
            return torch.randn(1 + 100_000 * sender, generator=seeded(sender, receiver))

        others = [rank for rank in range(me.size) if rank != me.rank]
        sends = [dist.isend(letter(me.rank, other), other, tag=3) for other in others]
        for other in others:
            dist.recv(got := torch.empty_like(letter(other, me.rank)), other, tag=3)
            assert got.equal(letter(other, me.rank))
        for send in sends:
            send.wait()

        # On two hosts, under other leaders than the job's; and on one.
        for members in ([2, 4, 5], [1, 4]):
            group = dist.new_group(members)
            if me.rank in members:
                dist.all_reduce(total := torch.full([100_000], me.rank), group=group)
                assert total.eq(sum(members)).all()

        # What a rank sent still arrives after it and its leader have gone.
        if me.rank == 4:
            dist.send(torch.tensor([7]), 5)
        if me.rank != 5:
            dist.destroy_process_group()
            return dist.FileStore(str(me.folder / "signals"), -1).set(f"gone {me.rank}", "")
        dist.FileStore(str(me.folder / "signals"), -1).wait([f"gone {rank}" for rank in others])
        dist.recv(got := torch.tensor([0]), 4)
        assert got == 7

    run_on_hosts(on_rank, UNEVEN)


@needs_namespaces
@pytest.mark.parametrize("ipv6", [False, True], ids=["IPv4", "IPv6"])
def test_ranks_find_their_own_address(ipv6):
    def on_rank(me):
        dist.all_reduce(total := torch.ones(100_000))
        assert total.eq(3).all()
        return tcp_sockets()[0][0][0]

    with make_site(2, ipv6=ipv6) as site:
        for master in ("", site.address(0)):
            if master:
                # Among IPv6 hosts this would be the first choice, if `MASTER_ADDR` did not show the way.
                site.add_address_that_nobody_reaches(1)
            environment = {"GLOO_SOCKET_IFNAME": "", "MASTER_ADDR": master}
            addresses = run_on_hosts(on_rank, [0, 1, 1], site, environment=environment)
            assert addresses == [site.address(host) for host in [0, 1, 1]]


def test_the_jobs_own_group_carries_the_gradients_beside_its_collectives():
    def on_rank(me):
        def receive_and_count(*arguments):
            carried.append(len(payload := receive(*arguments)))
            return payload

        by_tcp, carried, receive = gradients(me, torch.float32), [], TorchCarrier.receive
        TorchCarrier.receive = receive_and_count
        os.environ["BUCKETLINE_NETWORK"] = "torch"
        assert all(map(torch.equal, gradients(me, torch.float32), by_tcp))

        twins = Twins(me, nn.Sequential(nn.Linear(6, 700), nn.Linear(700, 700)), bucket_cap_mb=ONE_EACH)
        twins.model[0].weight.register_hook(lambda _: dist.all_reduce(torch.ones(1000)))
        before = sum(carried)
        twins.train(net_loss, steps=3)
        if me.rank in (0, 1):
            assert sum(carried) - before > 3 * 700 * 700 * 4

    run_on_hosts(on_rank, [0, 1, 0, 1], backend="gloo")


def test_a_job_on_one_host_opens_no_port():
    def on_rank(me):
        Twins(me, small_net()).train(net_loss, steps=1)
        return tcp_sockets()

    assert run_ranks(on_rank) == [([], [])] * 3


def test_the_formulas_for_traffic_hold_at_16_ranks():
    """The formulas are those of docs/hosts.md."""
    hosts, each, size, rows, width = 4, 4, 1 << 20, 2048, 126
    ranks, keyed_rows = hosts * each, rows * (8 + 4 * width)

    def table():
        indices = torch.arange(rows)[None]
        return torch.sparse_coo_tensor(indices, torch.ones(rows, width), (1 << 30, width), check_invariants=False)

    def gather():
        dist.all_gather_into_tensor(torch.empty(ranks * size // 64), torch.ones(size // 64))

    def scatter():
        dist.reduce_scatter_tensor(torch.empty(size // 4 // ranks), torch.ones(size // 4))

    # Each with the bytes that the leader of host 1 receives.
    share = (hosts - 1) / hosts
    expected = [
        (lambda: dist.all_reduce(torch.ones(size // 4)), 2 * share * size),
        (lambda: dist.all_reduce(torch.ones(size // 2, dtype=torch.bfloat16)), 3 * share * size),
        (lambda: dist.broadcast(torch.ones(size // 4), 0), size),
        (gather, (ranks - each) * size / 16),
        (scatter, share * size),
        (lambda: dist.all_to_all_single(torch.empty(size // 4), torch.ones(size // 4)), each * share * size),
        (lambda: dist.all_reduce(table()), 2 * share * keyed_rows),
    ]

    def on_rank(me):
        signals, measured = dist.FileStore(str(me.folder / "signals"), -1), []
        for number, (action, _) in enumerate(expected):
            before = sum(tcp_sockets()[1])
            signals.set(f"{number} {me.rank}", "")
            signals.wait([f"{number} {rank}" for rank in range(ranks)])
            action()
            measured.append(sum(tcp_sockets()[1]) - before)
        return measured, [len(each) for each in tcp_sockets()]

    results = run_on_hosts(on_rank, [rank // each for rank in range(ranks)])
    for rank, (measured, (ports, connections)) in enumerate(results):
        is_leader = rank % each == 0
        assert (ports, connections) == (1, 2 * (hosts - 1) if is_leader else 0)
        assert is_leader or not any(measured)
    # The rest is headers, signatures and heartbeats.
    for got, (_, formula) in zip(results[each][0], expected, strict=True):
        assert formula <= got <= 1.1 * formula
    assert results[0][0][0] <= 1.1 * expected[0][1], "rank 0 carries no more than another leader"
