"""The models whose training steps are timed."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .data import lookups

_TABLES, _TABLE_ROWS, _TABLE_WIDTH = 24, 50_000, 32
_BAGS, _BAG_SIZE = 512, 4


@dataclass(frozen=True)
class Model:
    build: Callable[[], nn.Module]
    batch: Callable[[torch.Generator], Tensor]
    is_sparse: bool = False


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        change: Tensor = super().forward(input)  # type: ignore[no-untyped-call]
        return input + change


def _stack(blocks: int, width: int) -> Model:
    def build() -> nn.Module:
        return nn.Sequential(*(_Residual(nn.LayerNorm(width), nn.Linear(width, width)) for _ in range(blocks)))

    return Model(build, lambda generator: torch.randn(32, width, generator=generator))


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU())


def _convolutional() -> nn.Module:
    """Most of its parameters come early in backward, and most of its work late."""
    layers = [_convolution(3, 32, stride=2)]
    for width in (64, 128, 256, 512):
        layers.append(_convolution(width // 2, width, stride=2))
        layers.append(_Residual(_convolution(width, width), _convolution(width, width)))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))


class _Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(_TABLE_ROWS, _TABLE_WIDTH, sparse=True) for _ in range(_TABLES))
        self.score = nn.Sequential(nn.Linear(_TABLES * _TABLE_WIDTH, 256), nn.SiLU(), nn.Linear(256, 1))

    def forward(self, bags: Tensor) -> Tensor:
        scores: Tensor = self.score(torch.hstack([table(bags[number]) for number, table in enumerate(self.tables)]))
        return scores


def _bags(generator: torch.Generator) -> Tensor:
    return lookups(_TABLES * _BAGS * _BAG_SIZE, _TABLE_ROWS, True, generator).view(_TABLES, _BAGS, _BAG_SIZE)


MODELS = {
    "wide": _stack(blocks=4, width=2048),
    "deep": _stack(blocks=100, width=128),
    "convolutional": Model(_convolutional, lambda generator: torch.randn(8, 3, 64, 64, generator=generator)),
    "recommender": Model(_Recommender, _bags, is_sparse=True),
}
