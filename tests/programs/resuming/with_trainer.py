"""A Trainer script with dropout, shuffling and accumulation, and by default no resume code."""

import argparse
import json
import os
import time

import pace
import torch
from torch import nn
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--folders", nargs="+", default=["out"], help="one for each training")
parser.add_argument("--resume", help="a checkpoint, or `last`")
parser.add_argument(
    "--patience", type=int, help="evaluations, none of which is better than the first"
)
parser.add_argument("--meter", action="store_true", help="a callback that needs steps and a log")
parser.add_argument("--lora", action="store_true")
parser.add_argument("--rows", type=int, default=368)
parser.add_argument("--target", type=float, default=2)
parser.add_argument("--stream", choices=["plain", "slow", "datasets"])
parser.add_argument("--settings", type=json.loads, default={})
args = parser.parse_args()
if "deepspeed" in args.settings:
    import deepspeed

    # It would spend a minute on compiling that.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.1), nn.Linear(64, 1))

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.layers(x), labels)}


class NotingTrainer(Trainer):
    def training_step(self, model, inputs, *rest, **options):
        pace.note(stage, self.state.global_step, self.state.max_steps, inputs["x"])
        return super().training_step(model, inputs, *rest, **options)

    def prediction_step(self, *rest, **options):
        pace.suffer("evaluation")
        return super().prediction_step(*rest, **options)

    def _save_rng_state(self, folder):
        pace.suffer("checkpoint")
        super()._save_rng_state(folder)
        pace.suffer("saved")


class Meter(TrainerCallback):
    def on_epoch_begin(self, *_, **__):
        self.steps = 0

    def on_step_end(self, *_, **__):
        self.steps += 1

    def on_evaluate(self, _, state, *__, **___):
        assert self.steps and state.log_history[-2]["step"] == state.global_step


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return read()


def read():
    for point in points:
        # Only before its first step, so that a resume is slow and the training is not.
        time.sleep(0.02 * (args.stream == "slow" and pace.now is None))
        print(file=reads, flush=True)
        yield point


torch.manual_seed(0)
model = Model()
points = [{"x": x, "labels": x[:1] * args.target} for x in torch.randn(args.rows, 8)]
dataset, reads = points, args.stream and open(f"{os.environ['SCRATCH']}/reads", "a")
if args.stream == "datasets":
    import datasets

    rows = datasets.Dataset.from_list([{k: it[k].tolist() for k in it} for it in points])
    rows = rows.to_iterable_dataset(num_shards=4)
    dataset = rows.map(lambda row: print(file=reads, flush=True) or row).with_format("torch")
elif args.stream:
    dataset = Stream()
layers = model.layers
if args.lora:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0", "2"], lora_dropout=0.2))
pace.watch(layers)
for stage, folder in enumerate(args.folders):
    settings = {
        "use_cpu": True,
        "ddp_backend": "gloo",
        "max_steps": 150 + stage,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
    }
    folder = time.strftime(folder)
    settings = TrainingArguments(folder, **{**settings, **args.settings})
    os.makedirs(folder, exist_ok=True)
    named = get_last_checkpoint(folder) if args.resume == "last" else args.resume
    assert named or args.resume != "last" or not os.listdir(folder), "the folder is not empty"
    stoppers = [EarlyStoppingCallback(args.patience, 1e9)] if args.patience else []
    data = {"train_dataset": dataset, "eval_dataset": points[:8]}
    trainer = NotingTrainer(model, settings, callbacks=stoppers + [Meter()] * args.meter, **data)
    trainer.train(resume_from_checkpoint=named)
    if trainer.is_world_process_zero():
        evaluations = [it["step"] for it in trainer.state.log_history if "eval_loss" in it]
        with open(f"{os.environ['SCRATCH']}/evaluations", "w") as file:
            print(evaluations, trainer.state.global_step, file=file)
pace.finish(model)
