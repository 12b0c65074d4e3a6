"""Trains with the framework that it is given, and reports its first step, or every 1,000th."""

import itertools
import os
import sys
import time

IS_BUSY = "BENCH_BUSY" in os.environ
steps = itertools.count()


def stepped(rank=0):
    step = next(steps)
    if step == 0 or (IS_BUSY and step % 1000 == 0):
        with open(os.environ["BENCH"] + "/reports", "w") as reports:
            reports.write(f"{rank} {os.getpid()} {os.getppid()}\n")
    if not IS_BUSY:
        time.sleep(0.05)


def with_dgl():
    import dgl
    import torch

    dgl.distributed.initialize(os.environ["DGL_IP_CONFIG"])
    torch.distributed.init_process_group("gloo")
    graph = dgl.distributed.DistGraph("graph")
    features = graph.ndata["features"]
    layer = dgl.nn.SAGEConv(features.shape[1], 4, "mean")
    model = torch.nn.parallel.DistributedDataParallel(layer)
    optimizer = torch.optim.Adam(model.parameters())
    nodes, sampler = torch.arange(graph.num_nodes()), dgl.dataloading.NeighborSampler([10])
    loader = dgl.dataloading.DistNodeDataLoader(graph, nodes, sampler, batch_size=128, shuffle=True)
    while True:
        for inputs, _, blocks in loader:
            optimizer.zero_grad()
            model(blocks[0], features[inputs]).square().mean().backward()
            optimizer.step()
            stepped()


def make_graph(folder, nodes, width):
    import dgl
    import torch

    graph = dgl.rand_graph(int(nodes), 10 * int(nodes))
    graph.ndata["features"] = torch.ones(int(nodes), 1)
    dgl.distributed.partition_graph(graph, "graph", 1, folder)
    # The partitioner would hold several copies of these.
    features = {"_N/features": torch.ones(int(nodes), int(width))}
    dgl.data.utils.save_tensors(f"{folder}/part0/node_feat.dgl", features)


def with_jax():
    import jax
    import numpy as np

    if "BENCH_PORT" in os.environ:
        address, rank = "127.0.0.1:" + os.environ["BENCH_PORT"], int(os.environ["RANK"])
        jax.distributed.initialize(address, 2, rank, cluster_detection_method="deactivate")
    else:
        jax.distributed.initialize()
    mesh = jax.sharding.Mesh(jax.devices(), ["batch"])
    rows = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))
    batch = jax.make_array_from_process_local_data(rows, np.ones((64, 200), np.float32))
    loss, rank = jax.jit(lambda it: (it.T @ it).sum()), jax.process_index()
    for step in itertools.count(1):
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            loss(batch).block_until_ready()
        stepped(rank)


def with_keras():
    import keras
    import numpy as np

    model = keras.Sequential([keras.Input([200]), keras.layers.Dense(200), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    report = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: stepped())
    model.fit(np.ones((32_000, 200)), np.ones(32_000), epochs=10**6, callbacks=[report], verbose=0)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
