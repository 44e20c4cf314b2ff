"""Small Lightning modules that note their losses, and a way to fit them. Only ranks import this."""

import contextlib

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ranks import seeded


def batches():
    generator = seeded(1)
    inputs, targets = torch.randn(48, 6, generator=generator), torch.randn(48, 1, generator=generator)
    return DataLoader(TensorDataset(inputs, targets), batch_size=4)


def regression(library):
    """The module's class for `lightning` or for `pytorch_lightning`."""

    class Regression(library.LightningModule):
        def __init__(self):
            super().__init__()
            # Each rank starts from other weights, which the wrapper must replace.
            torch.manual_seed(torch.distributed.get_rank())
            self.body = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Tanh())
            self.head = nn.Linear(16, 1)
            self.losses = []

        def loss(self, batch):
            loss = (self.head(self.body(batch[0])) - batch[1]).square().mean()
            self.losses.append(loss.item())
            return loss

        def training_step(self, batch):
            return self.loss(batch)

        def validation_step(self, batch):
            self.log("loss", self.loss(batch), sync_dist=True)

        def on_train_end(self):
            self.wrappers = [self.trainer.model]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)

    return Regression


Regression = regression(lightning)


class Manual(Regression):
    """Steps in every second batch, and does not synchronise in between."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        steps = batch_idx % 2 == 1
        with contextlib.nullcontext() if steps else self.trainer.strategy.block_backward_sync():
            self.manual_backward(self.loss(batch))
        if steps:
            self.clip_gradients(self.optimizers(), 0.5, "norm")
            self.optimizers().step()
            self.optimizers().zero_grad()


class EveryBatch(Manual):
    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class TakingTurns(Manual):
    """As a GAN: each optimizer has its own backward, in which the other's parameters are frozen."""

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.05) for part in (self.body, self.head)]


class IdleOnRank1(EveryBatch):
    """Rank 1 has nothing to learn from. Stock DDP needs its loss to reach the parameters all the same."""

    reaches_parameters = True

    def loss(self, batch):
        loss = super().loss(batch)
        if self.global_rank == 0:
            return loss
        return loss * 0 if self.reaches_parameters else torch.zeros((), requires_grad=True) * 0


def trainer(strategy, library=lightning, **options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    return library.Trainer(strategy=strategy, accelerator="cpu", devices=2, **{"max_epochs": 2, **quiet, **options})


def fit(model, strategy, ckpt_path=None, **options):
    trainer(strategy, **options).fit(model, batches(), ckpt_path=ckpt_path)
    return model


def train_with_fabric(strategy, epochs=1, save=None, load=None):
    """Steps in every second batch. Returns the Fabric, the model and its losses."""
    fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, devices=2)
    fabric.launch()
    torch.manual_seed(fabric.global_rank)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9))
    state, losses = {"model": model, "optimizer": optimizer}, []
    if load:
        assert fabric.load(load, state) == {}
    for number, (inputs, targets) in [*enumerate(batches())] * epochs:
        with fabric.no_backward_sync(model, enabled=number % 2 == 0):
            losses.append((model(inputs + fabric.global_rank) - targets).square().mean())
            fabric.backward(losses[-1])
        if number % 2 == 1:
            optimizer.step()
            optimizer.zero_grad()
    if save:
        fabric.save(save, state)
    return fabric, model, [loss.item() for loss in losses]
