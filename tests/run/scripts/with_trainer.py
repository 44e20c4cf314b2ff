"""A script for the Transformers Trainer."""

import torch
import transformers


class Regression(torch.nn.Linear):
    def forward(self, values):
        return {"loss": (super().forward(values) - 1).square().mean()}


torch.manual_seed(0)
examples = [{"values": each} for each in torch.randn(72, 8)]
arguments = transformers.TrainingArguments("output", use_cpu=True, max_steps=3, logging_steps=1, learning_rate=0.1)
trainer = transformers.Trainer(Regression(8, 1), arguments, train_dataset=examples)
trainer.train()
losses, models = [entry["loss"] for entry in trainer.state.log_history[:3]], [trainer.model_wrapped]
