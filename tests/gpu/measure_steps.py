"""Training steps, what a bucket costs, and memory, beside stock DDP on NCCL."""

import gc
import statistics

import torch
from torch import nn

import bucketline
from card import CARDS, DEVICE, claim
from measure import device_work, in_turns, seconds

WRAPPERS = (bucketline.DistributedDataParallel, nn.parallel.DistributedDataParallel)
WIDTH, LAYERS, BATCH = 768, 6, (16, 512)
BUCKETS, LAYERS_IN_A_BUCKET, SMALL_WIDTH = 16, 4, 128


def transformer_step(wrapper, dtype, **options):
    """An encoder of 43 million parameters. In f32 it runs under autocast."""

    def step():
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.float32):
            loss = wrapped(inputs).square().mean()
        loss.backward()
        optimizer.step()

    layers = (nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, dropout=0, batch_first=True) for _ in range(LAYERS))
    wrapped = wrapper(nn.Sequential(*layers).to(DEVICE, dtype), **options)
    optimizer = torch.optim.AdamW(wrapped.parameters(), lr=1e-5, fused=True)
    inputs = torch.randn(*BATCH, WIDTH, device=DEVICE, dtype=dtype)
    return step


def steps(me):
    claim(me)
    repeats, results = 20 if me.size <= CARDS else 2, {}
    for title, dtype, options in [
        ("under autocast", torch.float32, {}),
        ("in bf16", torch.bfloat16, {}),
        ("under autocast with gradient_as_bucket_view", torch.float32, {"gradient_as_bucket_view": True}),
        ("under autocast with find_unused_parameters", torch.float32, {"find_unused_parameters": True}),
    ]:
        contenders = [transformer_step(wrapper, dtype, **options) for wrapper in WRAPPERS]
        rounds = in_turns(lambda step: 1e3 * seconds(step, repeats), *contenders)
        results[f"ms for a transformer's step {title}, against stock DDP"] = rounds
    return results


def bucket_costs(me):
    """What wrapping adds to a backward pass, divided by its buckets. They are small, so only fixed costs count."""

    def backward_of(model):
        model.zero_grad()
        return model(inputs).sum().backward

    def host_us(model):
        return 1e6 * statistics.median(seconds(backward_of(model), 1, host_only=True) for _ in range(9))

    def launches(model):
        names = [name for name, _ in device_work(backward_of(model))]
        return len(names), sum(name.startswith("nccl") for name in names)

    def added(rounds):
        return [((ours - bare) / BUCKETS, (stock - bare) / BUCKETS) for ours, stock, bare in rounds]

    claim(me)
    results = {}
    for dtype in (torch.float32, torch.bfloat16):
        layers = range(BUCKETS * LAYERS_IN_A_BUCKET)
        *models, bare = (
            nn.Sequential(*(nn.Linear(SMALL_WIDTH, SMALL_WIDTH) for _ in layers)).to(DEVICE, dtype) for _ in range(3)
        )
        cap_mb = sum(each.nbytes for each in bare.parameters()) / BUCKETS / 2**20
        contenders = [
            *(wrapper(each, bucket_cap_mb=cap_mb) for wrapper, each in zip(WRAPPERS, models, strict=True)),
            bare,
        ]
        inputs = torch.randn(8, SMALL_WIDTH, device=DEVICE, dtype=dtype)
        about = (
            f"for a bucket of {2 * LAYERS_IN_A_BUCKET} {str(dtype).removeprefix('torch.')} tensors, against stock DDP"
        )
        results[f"us of the host {about}"] = added(in_turns(host_us, *contenders))
        assert len(contenders[0].plan().buckets) == BUCKETS
        everything, of_nccl = zip(*map(launches, contenders), strict=True)
        results |= {f"launches {about}": added([everything]), f"NCCL calls {about}": added([of_nccl])}
    return results


def memory(me):
    """All that the card holds, as bucketline's own pool is not in PyTorch's count."""

    def held_mib():
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        return (total - free) / 2**20

    def train(wrapper, as_views):
        layers = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(64))).to(DEVICE)
        wrapped = wrapper(layers, gradient_as_bucket_view=as_views)
        for _ in range(4):
            wrapped.zero_grad()
            wrapped(torch.ones(8, 2048, device=DEVICE)).sum().backward()
            torch.cuda.synchronize()
        torch.cuda.empty_cache()
        for _ in range(2):
            wrapped.zero_grad()
            wrapped(torch.ones(8, 2048, device=DEVICE)).sum().backward()
        return held_mib()

    def growth(wrapper, as_views):
        gc.collect()
        torch.cuda.empty_cache()
        before = held_mib()
        return train(wrapper, as_views) - before

    claim(me)
    for wrapper in WRAPPERS:
        growth(wrapper, as_views=False)
    return {
        f"MiB for 1 GiB of parameters with gradient_as_bucket_view={as_views}, against stock DDP": [
            tuple(growth(wrapper, as_views) for wrapper in WRAPPERS)
        ]
        for as_views in (False, True)
    }
