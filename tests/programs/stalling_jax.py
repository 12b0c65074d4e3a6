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
    return np.ones(4, np.float32)


jax.distributed.initialize()
rows = NamedSharding(Mesh(jax.devices(), ("batch",)), PartitionSpec("batch"))
total = jax.jit(lambda it: it.sum())
for step in range(1, 100_000):
    with jax.profiler.StepTraceAnnotation("train", step_num=step):
        float(total(jax.make_array_from_process_local_data(rows, read_shard(step))))
