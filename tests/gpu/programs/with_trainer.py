"""Hugging Face's Trainer with FSDP, and with no code to save or resume."""

import os
import sys

import accelerate
import rank
import tiny
import torch
import trouble
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = tiny.model(torch.nn.Dropout(0.2))

    def forward(self, features):
        return {"loss": tiny.loss(self.layers, features)}


class Watcher(TrainerCallback):
    began_at = None

    def on_step_begin(self, args, state, control, **_):
        if self.began_at is None:
            self.began_at = state.global_step
        trouble.strike(sys.argv[2] if sys.argv[1:] else "none", state.global_step)

    def on_step_end(self, args, state, control, **_):
        rank.note_step(state.global_step)


# Accelerate refuses some consumer GPUs without it.
os.environ["NCCL_P2P_DISABLE"] = "1"
rank.join()
arguments = TrainingArguments(
    "out",
    use_cpu=not rank.IS_ON_GPU,
    fsdp="full_shard",
    max_steps=60,
    learning_rate=1e-3,
    per_device_train_batch_size=tiny.BATCH,
    save_strategy="no",
    disable_tqdm=True,
    report_to=[],
)
if not rank.IS_ON_GPU:
    # FSDP2 works on gloo, but Accelerate ignores it unless it believes that it has GPUs.
    accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
watcher, rows = Watcher(), [{"features": it} for it in tiny.rows()]
trainer = Trainer(Model(), arguments, train_dataset=rows, callbacks=[watcher])
assert trainer.is_fsdp_enabled, "Trainer does not shard the model"
trainer.train()
rank.finish(began_at=watcher.began_at, weights=rank.digest(trainer.model))
