"""An ordinary Trainer script: a GPT-2 of 10.5 million parameters, on random tokens.

Its only extra is a callback that logs each step.
"""

import hashlib
import os
import time
from datetime import timedelta

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

FOLDER, OUTPUT = os.environ["BENCH"], "out"


class Log(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        with open(f"{FOLDER}/steps-{args.process_index}", "a") as log:
            print(state.global_step, time.monotonic(), os.getpid(), file=log)


# The peers notice a hang only by this. On CPUs, `ddp_timeout` is not passed on.
torch.distributed.init_process_group("gloo", timeout=timedelta(seconds=20))
settings = TrainingArguments(
    OUTPUT,
    use_cpu=True,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    max_steps=int(os.environ["BENCH_STEPS"]),
    save_steps=int(os.environ["BENCH_SAVE_STEPS"]),
    save_total_limit=2,
    per_device_train_batch_size=1,
    disable_tqdm=True,
    report_to=[],
)
torch.manual_seed(0)
shape = {"vocab_size": 1024, "n_positions": 8, "n_embd": 640, "n_layer": 2, "n_head": 10}
model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
texts = [{"input_ids": it, "labels": it} for it in torch.randint(1024, (8192, 8))]
os.makedirs(OUTPUT, exist_ok=True)
trainer = Trainer(model, settings, train_dataset=texts, callbacks=[Log()])
trainer.train(resume_from_checkpoint=get_last_checkpoint(OUTPUT))

weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
with open(f"{FOLDER}/weights-{settings.process_index}", "w") as file:
    print(weights.numel(), hashlib.sha256(weights.numpy()).hexdigest(), file=file)
