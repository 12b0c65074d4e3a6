"""Learns an embedding for each node of make_graph.py's graph, which `paceline.Loop` saves.

    paceline local --machines 2 --part-config /tmp/graph/communities.json --auto-resume -- \\
        python3 with_loop.py --ip_config '$(DGL_IP_CONFIG)' --folder /tmp/out

The embeddings, and the state of their sparse optimizer, are on the graph servers.
"""

import argparse
import time

import dgl
import paceline
import torch
import torch.distributed as dist
from dgl.dataloading import DistNodeDataLoader, NeighborSampler
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from train import Sage

WIDTH, NODES_EACH = 8, 1024


def main() -> None:
    parser = argparse.ArgumentParser(description="Learn node embeddings with DistDGL.")
    parser.add_argument("--ip_config", required=True)
    parser.add_argument("--folder", required=True, help="for the checkpoints")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--pause", type=float, default=0, help="seconds to add to each step")
    args = parser.parse_args()

    dgl.distributed.initialize(args.ip_config)
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    graph = dgl.distributed.DistGraph("communities")
    embedding = dgl.distributed.DistEmbedding(graph.num_nodes(), WIDTH, "learned")
    sparse = dgl.distributed.optim.SparseAdam([embedding], lr=0.05)
    model = DistributedDataParallel(Sage(WIDTH))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    # Each rank must take the same number of steps. All neighbours, as DGL's generator is not saved.
    nodes = dgl.distributed.node_split(graph.ndata["train_mask"], graph.get_partition_book())
    sampler = NeighborSampler([-1, -1])
    loader = DistNodeDataLoader(graph, nodes[:NODES_EACH], sampler, batch_size=128, shuffle=True)

    loop = paceline.Loop(
        args.folder, model=model, optimizer=optimizer, embedding=embedding, sparse=sparse
    )
    print(f"starting at step {loop.step}")
    for epoch in loop.epochs(args.epochs):
        for inputs, seeds, blocks in loop.batches(loader):
            scores = model(blocks, embedding(inputs))
            loss = nn.functional.cross_entropy(scores, graph.ndata["labels"][seeds])
            optimizer.zero_grad()
            sparse.zero_grad()
            loss.backward()
            optimizer.step()
            sparse.step()
            time.sleep(args.pause)
        print(f"epoch {epoch} step {loop.step} loss {loss.item():.3f}")

    learned = embedding.weight[torch.arange(graph.num_nodes())]
    print(f"done: embeddings of norm {learned.norm():.3f}")
    dist.barrier()


if __name__ == "__main__":
    main()
