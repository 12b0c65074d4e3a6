"""Trains slowly with Trainer or Lightning. The loss is NaN in step 4, and is never logged."""

import sys
import time

import torch

FRAMEWORK, STEPS = sys.argv[1], int(sys.argv[2])


def loss_of(outputs, step):
    # So that --save-every 1s saves before that step, and several times after it.
    time.sleep(0.45)
    return (outputs - 1).pow(2).mean() * (float("nan") if step == 3 else 1)


if FRAMEWORK == "trainer":
    from transformers import Trainer, TrainingArguments

    class Net(torch.nn.Linear):
        def forward(self, x):
            return {"loss": loss_of(super().forward(x), trainer.state.global_step)}

    settings = TrainingArguments("out", max_steps=STEPS, use_cpu=True, report_to=[])
    trainer = Trainer(Net(4, 1), settings, train_dataset=[{"x": x} for x in torch.randn(999, 4)])
    trainer.train()
else:
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return loss_of(self.net(batch), self.global_step)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = pl.Trainer(
        max_steps=STEPS, accelerator="cpu", logger=False, enable_checkpointing=False
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(999, 4)))
