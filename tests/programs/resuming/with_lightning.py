"""A Lightning script with shuffling, validation and a scheduler, and by default no resume code."""

import argparse
import importlib
import json
import os
import sys
import threading

import pace
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

parser = argparse.ArgumentParser()
parser.add_argument("--package", default="lightning.pytorch")
parser.add_argument("--fits", type=int, default=1)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--stream", action="store_true")
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--keeper", type=json.loads, help="ModelCheckpoint's options")
parser.add_argument("--lr", type=float, default=0.05)
parser.add_argument("--rows", type=int, help="[default: 200 for each rank]")
parser.add_argument("--restless", action="store_true", help="dropout, and a decay in each epoch")
parser.add_argument("--resume")
parser.add_argument("--settings", type=json.loads, default={})
args = parser.parse_args()
lightning = importlib.import_module(args.package)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
        if args.restless:
            self.layers.insert(2, nn.Dropout(0.1))

    def configure_model(self):
        if args.fsdp:
            from torch.distributed.fsdp import fully_shard

            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def loss(self, x):
        return nn.functional.mse_loss(self.layers(x), x[:, :1] * 2)

    def on_train_epoch_start(self):
        self.seen = 0
        if args.restless:
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

    def training_step(self, x, _):
        self.seen += len(x)
        pace.note(stage, self.global_step, 150, x)
        return self.loss(x)

    def validation_step(self, x, _):
        self.log("loss", self.loss(x), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=args.lr)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "loss"}}


class Stream(IterableDataset):
    def __iter__(self):
        return iter(points[:200])


def note_writer(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".distcp") and "w" in (arguments[1] or ""):
        with open(f"{os.environ['SCRATCH']}/writers", "a") as file:
            print(threading.current_thread().name, file=file)


if args.fsdp:
    sys.addaudithook(note_writer)
torch.manual_seed(0)
model, points = Model(), torch.randn(args.rows or 200 * int(os.environ["WORLD_SIZE"]), 8)
pace.watch(model.layers)
for stage in range(args.fits):  # noqa: B007
    settings = {
        "accelerator": "cpu",
        "strategy": "ddp" if os.environ["WORLD_SIZE"] != "1" else "auto",
        "num_nodes": int(os.environ["GROUP_WORLD_SIZE"]),
        "devices": int(os.environ["LOCAL_WORLD_SIZE"]),
        "max_epochs": 6,
        "accumulate_grad_batches": 2,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "callbacks": [lightning.callbacks.ModelCheckpoint(**args.keeper)] if args.keeper else [],
    }
    if args.fsdp:
        settings["strategy"] = lightning.strategies.ModelParallelStrategy(2, 1)
    loader = DataLoader(
        Stream() if args.stream else points,
        batch_size=4,
        shuffle=not args.stream,
        num_workers=args.workers,
        persistent_workers=args.workers > 0,
    )
    trainer = lightning.Trainer(**{**settings, **args.settings})
    trainer.fit(model, loader, DataLoader(points[:16], batch_size=8), ckpt_path=args.resume)
pace.finish(model)
