"""Trains a linear classifier with JAX, each process holding its own share of every batch.

paceline local --machines 2 --framework jax -- python3 train.py
"""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

FEATURES, CLASSES, BATCH, STEPS = 20, 5, 64, 100
CENTRES = np.random.default_rng(0).normal(size=(CLASSES, FEATURES))


def make_batch(seed: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Points scattered around one fixed centre for each class."""
    random = np.random.default_rng(seed)
    labels = random.integers(CLASSES, size=size)
    return CENTRES[labels] + 1.5 * random.normal(size=(size, FEATURES)), labels


def loss(weights: jax.Array, features: jax.Array, labels: jax.Array) -> jax.Array:
    scores = jax.nn.log_softmax(features @ weights)
    return -jnp.mean(jnp.sum(scores * jax.nn.one_hot(labels, CLASSES), axis=1))


@jax.jit
def descend(weights: jax.Array, features: jax.Array, labels: jax.Array) -> jax.Array:
    return weights - 0.1 * jax.grad(loss)(weights, features, labels)


def main() -> None:
    jax.distributed.initialize()
    rank, processes = jax.process_index(), jax.process_count()
    by_example = NamedSharding(Mesh(jax.devices(), ("batch",)), PartitionSpec("batch"))

    weights = np.zeros((FEATURES, CLASSES), np.float32)
    for step in range(STEPS):
        batch = make_batch(2 + step * processes + rank, BATCH)
        shared = [jax.make_array_from_process_local_data(by_example, part) for part in batch]
        weights = descend(weights, *shared).block_until_ready()

    learned = np.asarray(weights)
    features, labels = make_batch(seed=1, size=2000)
    accuracy = ((features @ learned).argmax(1) == labels).mean()
    digest = hashlib.sha256(learned.tobytes()).hexdigest()[:16]
    print(f"done: rank {rank} of {processes} accuracy {accuracy:.3f} weights {digest}")


if __name__ == "__main__":
    main()
