"""A plain loop, which prints nothing. With the argument `fsdp` it shards the model."""

import sys

import torch
import torch.distributed as dist
import trouble

dist.init_process_group("gloo")
model = trouble.Model()
if sys.argv[1:] == ["fsdp"]:
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for number, batch in enumerate(trouble.loader(), 1):
    model(**batch)["loss"].backward()
    if number % trouble.ACCUMULATION == 0:
        optimizer.step()
        optimizer.zero_grad()
    if number == trouble.STEPS * trouble.ACCUMULATION:
        break
dist.destroy_process_group()
