"""A small transformer that learns to predict the next byte of Python's help topics, which every installation has."""

import pydoc_data.topics
from collections.abc import Iterable

import torch
from torch import Tensor, nn

_CONTEXT = 32
_HELD_OUT_WINDOWS = 512


class Predictor(nn.Module):
    """It has a million parameters at a `width` of 192."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.table, self.positions = nn.Embedding(256, width), nn.Parameter(torch.randn(_CONTEXT, width))
        layer = nn.TransformerEncoderLayer(width, 6, 2 * width, dropout=0, batch_first=True, norm_first=True)
        self.body = nn.TransformerEncoder(layer, 3, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, 256)

    def forward(self, windows: Tensor) -> Tensor:
        future = torch.ones(_CONTEXT, _CONTEXT, dtype=torch.bool, device=windows.device).triu(1)
        scores = self.head(self.body(self.table(windows[:, :-1]) + self.positions, future))
        return nn.functional.cross_entropy(scores.mT, windows[:, 1:])


def training_and_held_out(device: torch.device) -> tuple[Tensor, Tensor]:
    """Windows of text, from different topics."""

    def windows_of(topics: Iterable[str]) -> Tensor:
        return torch.tensor(list("".join(topics).encode()), device=device).unfold(0, _CONTEXT + 1, 1)

    topics = sorted(set(pydoc_data.topics.topics.values()))
    held_out = windows_of(topics[::8])
    training = windows_of(topic for number, topic in enumerate(topics) if number % 8)
    return training, held_out[:: len(held_out) // _HELD_OUT_WINDOWS]
