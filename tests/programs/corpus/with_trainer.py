"""Hugging Face's Trainer, which resumes from its last checkpoint."""

import os

import trouble
from transformers import Trainer, TrainingArguments

arguments = TrainingArguments(
    "out",
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=trouble.STEPS,
    per_device_train_batch_size=trouble.BATCH,
    gradient_accumulation_steps=trouble.ACCUMULATION,
    dataloader_num_workers=int(trouble.KIND == "stuck_loader"),
    logging_steps=5,
    save_steps=int(os.environ.get("SAVE_STEPS", trouble.STEPS)),
    disable_tqdm=True,
    report_to=[],
)
trainer = Trainer(trouble.Model(), arguments, train_dataset=trouble.Points())
trainer.train(resume_from_checkpoint=bool(os.listdir("out")) if os.path.isdir("out") else None)
