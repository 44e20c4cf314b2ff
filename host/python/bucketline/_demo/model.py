"""The next-word model, its batches and its optimisers."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

CONTEXT = 4
BATCH = 128
_EMBEDDING = 64
_WIDTH = 512
_NARROW = 128
_WARM_UP_STEPS = 20


class NextWord(nn.Module):
    """Scores each word of the vocabulary as the one that follows `CONTEXT` words."""

    def __init__(self, vocabulary_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, _EMBEDDING, sparse=True)
        self.widen = nn.Linear(CONTEXT * _EMBEDDING, _WIDTH)
        self.layers = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(4))
        self.narrow = nn.Linear(_WIDTH, _NARROW)
        self.scores = nn.Linear(_NARROW, vocabulary_size)

    def forward(self, contexts: Tensor) -> Tensor:
        hidden = self.widen(self.embedding(contexts).flatten(1))
        for layer in self.layers:
            hidden = hidden + layer(_normalised(hidden)).relu()
        scores: Tensor = self.scores(_normalised(self.narrow(hidden)))
        return scores


def _normalised(values: Tensor) -> Tensor:
    return nn.functional.layer_norm(values, values.shape[-1:])


def batches(words: list[int], rank: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Contexts and the words that follow them, without end. Each rank draws its own."""
    windows = torch.tensor(words).unfold(0, CONTEXT + 1, 1)
    generator = torch.Generator().manual_seed(rank)
    while True:
        drawn = windows[torch.randint(len(windows), (BATCH,), generator=generator)]
        yield drawn[:, :-1], drawn[:, -1]


def schedules(model: NextWord, steps: int) -> list[torch.optim.lr_scheduler.LRScheduler]:
    """Each holds its optimiser. The rate warms up, then falls to zero."""
    dense = [parameter for parameter in model.parameters() if parameter is not model.embedding.weight]
    optimisers = [
        torch.optim.SparseAdam([model.embedding.weight], lr=0.03),
        torch.optim.Adam(dense, lr=2e-3, fused=True),
    ]

    def factor(step: int) -> float:
        return min((step + 1) / _WARM_UP_STEPS, 1) * (1 - step / steps)

    return [torch.optim.lr_scheduler.LambdaLR(optimiser, factor) for optimiser in optimisers]
