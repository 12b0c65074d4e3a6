"""An ordinary Trainer script: a GPT-2 of 10.5 million parameters, on random tokens.

Its only extra is a callback that logs each step. BENCH_LAYERS=21 makes it ten times the size.
"""

import glob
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
        control.should_save &= state.global_step > int(os.environ["BENCH_SAVE_AFTER"])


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
    enable_jit_checkpoint="BENCH_JIT" in os.environ,
)
torch.manual_seed(0)
shape = {"vocab_size": 1024, "n_positions": 8, "n_embd": 640, "n_head": 10}
shape["n_layer"] = int(os.environ.get("BENCH_LAYERS", 2))
model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
texts = [{"input_ids": it, "labels": it} for it in torch.randint(1024, (8192, 8))]
os.makedirs(OUTPUT, exist_ok=True)
trainer = Trainer(model, settings, train_dataset=texts, callbacks=[Log()])
last = get_last_checkpoint(OUTPUT)
if last and os.path.exists(f"{last}/checkpoint-is-incomplete.txt"):
    # A save on SIGTERM leaves that, for the script to heed.
    whole = (it for it in glob.glob(f"{OUTPUT}/checkpoint-*") if not glob.glob(f"{it}/*.txt"))
    last = max(whole, key=lambda it: int(it.rpartition("-")[2]), default=None)
trainer.train(resume_from_checkpoint=last)

weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
with open(f"{FOLDER}/weights-{settings.process_index}", "w") as file:
    print(weights.numel(), hashlib.sha256(weights.numpy()).hexdigest(), file=file)
