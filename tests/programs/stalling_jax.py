"""Annotated steps on two processes. The argument says what rank 1 does from step 40 on."""

import sys
import time

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def read_shard(step):
    if step >= 40 and jax.process_index() == 1:
        time.sleep({"stuck": 600, "slow": 0.1}[sys.argv[1]])
    time.sleep(0.02)
    # JAX waits for little work inside the call, and for more where the result is read.
    return np.ones((64, {"stuck": 1, "slow": 200}[sys.argv[1]]), np.float32)


jax.distributed.initialize()
rows = NamedSharding(Mesh(jax.devices(), ("batch",)), PartitionSpec("batch"))
total = jax.jit(lambda it: (it.T @ it).sum())
for step in range(1, 100_000):
    with jax.profiler.StepTraceAnnotation("train", step_num=step):
        float(total(jax.make_array_from_process_local_data(rows, read_shard(step))))
