"""Counts to 60 under a strategy of TensorFlow's, and resumes from the chief's checkpoint.

Only the attempt that the argument names comes to an end.
"""

import os
import sys
import tempfile
import time

import tensorflow as tf

resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
cluster = resolver.cluster_spec()
has_servers = "ps" in cluster.jobs
if has_servers and resolver.task_type != "chief":
    tf.distribute.Server(cluster, resolver.task_type, resolver.task_id).join()
kind = "ParameterServerStrategy" if has_servers else "MultiWorkerMirroredStrategy"
strategy = getattr(tf.distribute, kind)(resolver)
with strategy.scope():
    count = tf.Variable(0.0, aggregation=tf.VariableAggregation.MEAN)
step = tf.function(lambda: strategy.run(lambda: count.assign_add(1.0)))
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy) if has_servers else None

checkpoint = tf.train.Checkpoint(count=count)
checkpoint.restore(tf.train.latest_checkpoint("out"))
folder = "out" if resolver.task_id == 0 else tempfile.mkdtemp()
manager = tf.train.CheckpointManager(checkpoint, folder, 2)
print(f"starting at step {int(count.numpy())}")
while count.numpy() < 60 or os.environ["PACELINE_ATTEMPT"] != sys.argv[1]:
    coordinator.schedule(step).fetch() if coordinator else step()
    if count.numpy() % 10 == 0:
        manager.save()
        print(f"saved step {int(count.numpy())}")
    time.sleep(0.1)
print("done")
