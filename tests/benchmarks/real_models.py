"""Trains distilgpt2 and resnet18 under stock DDP on Gloo and under bucketline, and compares the losses.

`make compare` runs this. It downloads distilgpt2, so it is not one of the tests.
"""

import functools
import math
import os
import sys
from pydoc_data.topics import topics

import torch
import torchvision
import transformers

import bucketline
from ranks import run_ranks, seeded

RANKS = 2
STEPS = 10
TOLERANCE = 1e-4
# How far training must lower the loss of the first batch, so that equal losses cannot come from idle optimisers.
LEAST_FALL = 0.01
# The first run includes the download.
PATIENCE_S = 1800
GPT = "distilbert/distilgpt2"


def distilgpt2(rank):
    """The model, its optimiser, a batch for each step, and the loss of a batch."""
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT)
    tokens = tokenizer("\n".join(topics.values())[:50_000], return_tensors="pt", verbose=False).input_ids[0]
    windows = tokens.unfold(0, 32, 32)
    batches = windows[torch.randint(len(windows), (STEPS, 2), generator=seeded(rank))]
    optimiser = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    return model, optimiser, batches, lambda wrapped, batch: wrapped(input_ids=batch, labels=batch).loss


def resnet18(rank):
    """Its images are seeded noise around one random pattern for each of ten classes."""
    model = torchvision.models.resnet18(num_classes=10)
    patterns = torch.randn(10, 3, 64, 64, generator=seeded(RANKS))
    generator = seeded(rank)
    labels = torch.randint(10, (STEPS, 8), generator=generator)
    images = patterns[labels] + torch.randn(STEPS, 8, 3, 64, 64, generator=generator)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)

    def loss_of(wrapped, batch):
        return torch.nn.functional.cross_entropy(wrapped(batch[0]), batch[1])

    return model, optimiser, list(zip(images, labels, strict=True)), loss_of


def train(prepare, wrapper, me):
    """Each step's loss, and last the first batch's loss again."""
    model, optimiser, batches, loss_of = prepare(me.rank)
    wrapped = wrapper(model.train())

    def forward(step):
        torch.manual_seed(step * RANKS + me.rank)  # for dropout
        return loss_of(wrapped, batches[step])

    losses = []
    for step in range(STEPS):
        optimiser.zero_grad()
        loss = forward(step)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    with torch.no_grad():
        return [*losses, forward(0).item()]


def compare(prepare):
    """Prints both runs' losses, and returns what is wrong with them."""
    wrappers = {"gloo": torch.nn.parallel.DistributedDataParallel, "bucketline": bucketline.DistributedDataParallel}
    stock, ours = (
        run_ranks(functools.partial(train, prepare, wrapper), RANKS, backend, PATIENCE_S, patience_s=PATIENCE_S)
        for backend, wrapper in wrappers.items()
    )
    print(
        f"{prepare.__name__}\nstep   "
        + "".join(f"{f'rank {rank}: stock':>16}{'bucketline':>12}" for rank in range(RANKS))
    )
    for row, label in enumerate([*range(STEPS), "0 again"]):
        print(f"{label:<7}" + "".join(f"{stock[rank][row]:16.6f}{ours[rank][row]:12.6f}" for rank in range(RANKS)))
    differences = [abs(a - b) for pair in zip(stock, ours, strict=True) for a, b in zip(*pair, strict=True)]
    largest = math.nan if any(map(math.isnan, differences)) else max(differences)
    print(f"largest difference: {largest:.3g}\n", flush=True)

    faults = []
    if not largest <= TOLERANCE:
        faults.append(f"{prepare.__name__}: the losses differ by more than {TOLERANCE}")
    if not all(losses[0] - losses[-1] >= LEAST_FALL for losses in ours):
        faults.append(f"{prepare.__name__}: training did not lower the first batch's loss")
    return faults


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    faults = compare(resnet18) + compare(distilgpt2)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
