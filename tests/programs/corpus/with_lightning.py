"""Lightning, which prints nothing while it trains."""

import os

import lightning
import torch
import trouble


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = trouble.Model()

    def training_step(self, batch):
        loss = self.model(**batch)["loss"]
        self.log("train_loss", loss)
        return loss

    def train_dataloader(self):
        return trouble.loader()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


lightning.Trainer(
    strategy="ddp",
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    max_steps=trouble.STEPS,
    accumulate_grad_batches=trouble.ACCUMULATION,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
).fit(Module())
