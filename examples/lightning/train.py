"""Trains a small classifier with Lightning, and resumes from its last checkpoint.

    paceline local --machines 2 -- python3 train.py --folder /tmp/lightning

All machines must see the folder, or it must be their --checkpoint-dir. Lightning takes the agent
for torchrun, and starts no process.
"""

import argparse
import hashlib
import os
import time
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FEATURES, CLASSES = 20, 5


def make_points(seed: int, size: int) -> TensorDataset:
    """Points scattered around one fixed centre for each class."""
    centres = torch.randn(CLASSES, FEATURES, generator=torch.Generator().manual_seed(0))
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (size,), generator=random)
    noise = torch.randn(size, FEATURES, generator=random)
    return TensorDataset(centres[labels] + 1.5 * noise, labels)


class Classifier(lightning.LightningModule):
    def __init__(self, pause: float) -> None:
        super().__init__()
        self.layer = nn.Linear(FEATURES, CLASSES)
        self.pause = pause

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_train_start(self) -> None:
        self.print(f"starting at epoch {self.current_epoch}")

    def on_train_epoch_start(self) -> None:
        self.print(f"epoch {self.current_epoch} begins")
        time.sleep(self.pause)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small classifier with Lightning.")
    parser.add_argument("--folder", type=Path, required=True, help="for the checkpoints")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--pause", type=float, default=0, help="seconds to add to each epoch")
    args = parser.parse_args()

    torch.manual_seed(0)
    trainer = lightning.Trainer(
        strategy="ddp",
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        max_epochs=args.epochs,
        callbacks=[ModelCheckpoint(args.folder, save_last=True)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model, last = Classifier(args.pause), args.folder / "last.ckpt"
    loader = DataLoader(make_points(seed=2, size=1024), batch_size=64)
    trainer.fit(model, loader, ckpt_path=last if last.exists() else None)

    features, labels = make_points(seed=1, size=2000).tensors
    accuracy = (model.layer(features).argmax(1) == labels).float().mean()
    digest = hashlib.sha256(repr(model.layer.weight.tolist()).encode()).hexdigest()[:16]
    print(f"done: rank {trainer.global_rank} accuracy {accuracy:.3f} weights {digest}")


if __name__ == "__main__":
    main()
