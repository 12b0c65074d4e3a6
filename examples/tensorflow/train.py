"""Trains a linear classifier with TensorFlow, mirrored on all workers or on parameter servers.

    paceline local --machines 2 --framework tensorflow -- python3 train.py
    paceline local --machines 3 --ps 1 -- python3 train.py

It reads only TF_CONFIG, so it runs in a TFJob as it is.
"""

import hashlib

import tensorflow as tf

FEATURES, CLASSES, BATCH, STEPS = 20, 5, 64, 100


def make_batch(size: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Points scattered around one fixed centre for each class."""
    centres = tf.random.stateless_normal([CLASSES, FEATURES], seed=[0, 0])
    labels = tf.random.uniform([size], maxval=CLASSES, dtype=tf.int32)
    return tf.gather(centres, labels) + 1.5 * tf.random.normal([size, FEATURES]), labels


def main() -> None:
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    cluster = resolver.cluster_spec()
    has_servers = "ps" in cluster.jobs
    if has_servers and resolver.task_type != "chief":
        # This never returns. The agent stops it once the chief is done.
        tf.distribute.Server(cluster, resolver.task_type, resolver.task_id).join()

    if has_servers:
        strategy = tf.distribute.ParameterServerStrategy(resolver)
    else:
        strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)
    with strategy.scope():
        mean = tf.VariableAggregation.MEAN
        weights = tf.Variable(tf.zeros([FEATURES, CLASSES]), aggregation=mean)

    def descend() -> None:
        features, labels = make_batch(BATCH)
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, features @ weights)
            loss = tf.reduce_mean(losses)
        weights.assign_sub(0.1 * tape.gradient(loss, weights))

    step = tf.function(lambda: strategy.run(descend))
    if has_servers:
        coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        for _ in range(STEPS):
            coordinator.schedule(step)
        coordinator.join()
    else:
        for _ in range(STEPS):
            step()

    learned = weights.numpy()
    features, labels = make_batch(2000)
    accuracy = ((features.numpy() @ learned).argmax(1) == labels.numpy()).mean()
    digest = hashlib.sha256(learned.tobytes()).hexdigest()[:16]
    print(f"done: rank {resolver.task_id} accuracy {accuracy:.3f} weights {digest}")


if __name__ == "__main__":
    main()
