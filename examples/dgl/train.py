"""Trains GraphSAGE with DistDGL on the graph of make_graph.py, and resumes from its checkpoint.

    paceline local --machines 2 --part-config /tmp/graph/communities.json -- \\
        python3 train.py --ip_config '$(DGL_IP_CONFIG)' --checkpoint /tmp/sage.pt

The graph servers run this same script: for them, `initialize` never returns.
"""

import argparse
import hashlib
import time
from pathlib import Path

import dgl
import torch
import torch.distributed as dist
from dgl.dataloading import DistNodeDataLoader, NeighborSampler
from dgl.nn import SAGEConv
from torch import nn
from torch.nn.parallel import DistributedDataParallel

CLASSES, HIDDEN = 4, 32


class Sage(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.first = SAGEConv(features, HIDDEN, "mean")
        self.second = SAGEConv(HIDDEN, CLASSES, "mean")

    def forward(self, blocks: list[dgl.DGLGraph], features: torch.Tensor) -> torch.Tensor:
        return self.second(blocks[1], torch.relu(self.first(blocks[0], features)))


def make_loader(graph: dgl.distributed.DistGraph, mask: str) -> DistNodeDataLoader:
    nodes = dgl.distributed.node_split(graph.ndata[mask], graph.get_partition_book())
    return DistNodeDataLoader(graph, nodes, NeighborSampler([10, 10]), batch_size=128, shuffle=True)


def resume(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Rank 0 reads for all, so the machines need no shared folder."""
    shared = [torch.load(path) if dist.get_rank() == 0 and path.exists() else None]
    dist.broadcast_object_list(shared)
    if shared[0] is None:
        return 0
    model.load_state_dict(shared[0]["model"])
    optimizer.load_state_dict(shared[0]["optimizer"])
    return int(shared[0]["epoch"])


def save(path: Path, epoch: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Writes and then renames, so that a kill never leaves half a checkpoint."""
    partial = path.with_suffix(".partial")
    state = {"epoch": epoch, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, partial)
    partial.replace(path)


@torch.no_grad()
def evaluate(model: nn.Module, graph: dgl.distributed.DistGraph) -> float:
    right_and_seen = torch.zeros(2)
    for inputs, seeds, blocks in make_loader(graph, "test_mask"):
        guesses = model(blocks, graph.ndata["features"][inputs]).argmax(1)
        right = (guesses == graph.ndata["labels"][seeds]).sum()
        right_and_seen += torch.tensor([right, len(seeds)])
    dist.all_reduce(right_and_seen)
    return float(right_and_seen[0] / right_and_seen[1])


def main() -> None:
    parser = argparse.ArgumentParser(description="Train GraphSAGE with DistDGL.")
    parser.add_argument("--graph_name", default="communities")
    parser.add_argument("--ip_config", required=True)
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--pause", type=float, default=0, help="seconds to add to each epoch")
    args = parser.parse_args()

    dgl.distributed.initialize(args.ip_config)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    graph = dgl.distributed.DistGraph(args.graph_name)
    part = graph.get_partition_book().partid
    print(f"rank {rank} is beside partition {part}, of {graph.local_partition.num_nodes()} nodes")

    model = Sage(graph.ndata["features"].shape[1])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    first_epoch = resume(args.checkpoint, model, optimizer)
    # Before the loader, whose thread would race with DDP to import torch._dynamo.
    parallel = DistributedDataParallel(model)
    loader = make_loader(graph, "train_mask")
    if rank == 0:
        print(f"starting at epoch {first_epoch}")

    for epoch in range(first_epoch + 1, args.epochs + 1):
        # The ranks may have different numbers of batches.
        with parallel.join():
            for inputs, seeds, blocks in loader:
                scores = parallel(blocks, graph.ndata["features"][inputs])
                loss = nn.functional.cross_entropy(scores, graph.ndata["labels"][seeds])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        if rank == 0:
            save(args.checkpoint, epoch, model, optimizer)
            print(f"epoch {epoch} loss {loss.item():.3f}")
        time.sleep(args.pause)

    weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
    digest = hashlib.sha256(repr(weights).encode()).hexdigest()[:16]
    print(f"done: rank {rank} accuracy {evaluate(model, graph):.3f} weights {digest}")


if __name__ == "__main__":
    main()
