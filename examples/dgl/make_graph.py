"""Makes up a graph of communities, and partitions it for DistDGL.

    python3 make_graph.py --parts 2 --out /tmp/graph

A node's features hint only weakly at its community, so a model has to use the neighbours.
"""

import argparse

import dgl
import torch

NODES, CLASSES, FEATURES, DEGREE = 4000, 4, 16, 10


def make_graph() -> dgl.DGLGraph:
    torch.manual_seed(0)
    labels = torch.arange(NODES) % CLASSES
    sources = torch.arange(NODES).repeat(DEGREE)
    anyone = torch.randint(NODES, sources.shape)
    same_community = anyone - anyone % CLASSES + labels[sources]
    targets = torch.where(torch.rand(sources.shape) < 0.8, same_community, anyone)

    graph = dgl.to_bidirected(dgl.graph((sources, targets), num_nodes=NODES))
    centres = torch.randn(CLASSES, FEATURES)
    graph.ndata["features"] = centres[labels] + 4 * torch.randn(NODES, FEATURES)
    graph.ndata["labels"] = labels
    for_training = torch.rand(NODES) < 0.7
    graph.ndata["train_mask"] = for_training.to(torch.uint8)
    graph.ndata["test_mask"] = (~for_training).to(torch.uint8)
    return graph


def main() -> None:
    parser = argparse.ArgumentParser(description="Make and partition a small graph.")
    parser.add_argument("--parts", type=int, required=True, help="one for each machine")
    parser.add_argument("--out", required=True, help="gets communities.json and the parts")
    parser.add_argument("--graphbolt", action="store_true", help="use GraphBolt's format")
    args = parser.parse_args()
    options = {"part_method": "random", "use_graphbolt": args.graphbolt}
    dgl.distributed.partition_graph(make_graph(), "communities", args.parts, args.out, **options)


if __name__ == "__main__":
    main()
