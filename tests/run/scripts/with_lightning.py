"""A script for Lightning's own strategy."""

import lightning
import torch


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        loss = (self.layer(batch) - 1).square().mean()
        losses.append(loss.item())
        return loss

    def on_train_end(self):
        models.append(self.trainer.model)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


losses, models = [], []
torch.manual_seed(0)
trainer = lightning.Trainer(accelerator="cpu", devices=3, max_epochs=1, barebones=True)
trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(36, 8), batch_size=4))
