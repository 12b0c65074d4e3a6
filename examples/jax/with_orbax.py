"""The training of train.py, which saves with Orbax and resumes from its latest checkpoint.

    paceline local --machines 2 --framework jax --auto-resume -- \\
        python3 with_orbax.py --folder /tmp/out

The manager's own policy saves every 50 steps. With --auto-resume it also saves on a preemption.
"""

import argparse
import hashlib
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from train import BATCH, CLASSES, FEATURES, descend, make_batch


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a classifier with JAX and Orbax.")
    parser.add_argument("--folder", type=Path, required=True, help="for the checkpoints")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--pause", type=float, default=0, help="seconds to add to each step")
    args = parser.parse_args()

    jax.distributed.initialize()
    rank, processes = jax.process_index(), jax.process_count()
    mesh = Mesh(jax.devices(), ("batch",))
    by_example = NamedSharding(mesh, PartitionSpec("batch"))
    zeros = np.zeros((FEATURES, CLASSES), np.float32)
    weights = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec()), zeros)

    policy = ocp.checkpoint_managers.FixedIntervalPolicy(50)
    options = ocp.CheckpointManagerOptions(save_decision_policy=policy, max_to_keep=2)
    with ocp.CheckpointManager(args.folder.absolute(), options=options) as manager:
        latest = manager.latest_step() or 0
        if latest:
            restore = ocp.args.StandardRestore({"weights": weights})
            weights = manager.restore(latest, args=restore)["weights"]
        print(f"starting at step {latest}")
        for step in range(latest + 1, args.steps + 1):
            batch = make_batch(2 + step * processes + rank, BATCH)
            shared = [jax.make_array_from_process_local_data(by_example, part) for part in batch]
            weights = descend(weights, *shared).block_until_ready()
            manager.save(step, args=ocp.args.StandardSave({"weights": weights}))
            time.sleep(args.pause)

    learned = np.asarray(weights)
    features, labels = make_batch(seed=1, size=2000)
    accuracy = ((features @ learned).argmax(1) == labels).mean()
    digest = hashlib.sha256(learned.tobytes()).hexdigest()[:16]
    print(f"done: rank {rank} of {processes} accuracy {accuracy:.3f} weights {digest}")


if __name__ == "__main__":
    main()
