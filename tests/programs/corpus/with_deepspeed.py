"""DeepSpeed's ZeRO, with two groups of parameters."""

import deepspeed
import torch
import trouble

# On CPUs it would first compile an all_reduce through shared memory, which takes minutes.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
torch.distributed.init_process_group("gloo")
model = trouble.Model()
groups = [{"params": [model.layer.weight]}, {"params": [model.layer.bias], "weight_decay": 0}]
config = {
    "train_micro_batch_size_per_gpu": trouble.BATCH,
    "gradient_accumulation_steps": trouble.ACCUMULATION,
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
}
optimizer = torch.optim.AdamW(groups, lr=0.01)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for batch in trouble.loader():
    engine.backward(engine(**batch)["loss"])
    engine.step()
    if engine.global_steps == trouble.STEPS:
        break
torch.distributed.destroy_process_group()
