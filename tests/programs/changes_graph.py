"""Says what it finds on DGL's servers, changes that, and waits at the gate of its attempt.

In attempt N, it also runs the code in the file CHANGE-N.
"""

import os
import threading
import time

import dgl
import torch
import torch.distributed as dist

ATTEMPT = os.environ["PACELINE_ATTEMPT"]


def main():
    if "WITH_THREAD" in os.environ:
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    dgl.distributed.initialize(os.environ["DGL_IP_CONFIG"], use_graphbolt="BOLT" in os.environ)
    dist.init_process_group("gloo")
    graph = dgl.distributed.DistGraph("communities")
    everyone = torch.arange(graph.num_nodes())
    made = dgl.distributed.DistTensor([len(everyone)], torch.float32, "made", persistent=True)
    embedding = dgl.distributed.DistEmbedding(len(everyone), 2, "embedding")
    sampler = dgl.dataloading.NeighborSampler([-1])
    loader = dgl.dataloading.DistNodeDataLoader(graph, everyone, sampler, batch_size=1000)
    edges = sum(blocks[0].num_edges() for _, _, blocks in loader)
    tensors = graph.ndata["features"], graph.ndata["labels"], made, embedding.weight
    print(
        "finds", "/".join(str(it) for it in [edges, *(it[everyone].sum().item() for it in tensors)])
    )
    dist.barrier()

    made[everyone] = torch.ones(len(everyone))
    embedding.weight[everyone] = torch.ones(len(everyone), 2)
    if os.path.exists(f"CHANGE-{ATTEMPT}"):
        exec(open(f"CHANGE-{ATTEMPT}").read())
    graph.barrier()
    print(f"holding {ATTEMPT}")
    while not os.path.exists("end"):
        time.sleep(0.02)


if __name__ == "__main__":
    main()
