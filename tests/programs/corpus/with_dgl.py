"""DistDGL, with its own servers and loader."""

import itertools
import os

import dgl
import torch
import trouble
from dgl.dataloading import DistNodeDataLoader, NeighborSampler


class Sampler(NeighborSampler):
    reads = 0

    def sample_blocks(self, *arguments, **options):
        self.reads += trouble.BATCH
        trouble.read_shard(self.reads)
        return super().sample_blocks(*arguments, **options)


def main():
    dgl.distributed.initialize(os.environ["DGL_IP_CONFIG"])
    torch.distributed.init_process_group("gloo")
    graph = dgl.distributed.DistGraph("communities")
    model = torch.nn.parallel.DistributedDataParallel(trouble.Model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    nodes = dgl.distributed.node_split(graph.ndata["train_mask"], graph.get_partition_book())
    loader = DistNodeDataLoader(graph, nodes, Sampler([2]), batch_size=trouble.BATCH)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for number, (_, seeds, _) in enumerate(batches, 1):
        features = graph.ndata["features"][seeds][:, :1].expand(-1, trouble.FEATURES)
        model(features, graph.ndata["labels"][seeds].float())["loss"].backward()
        if number % trouble.ACCUMULATION == 0:
            optimizer.step()
            optimizer.zero_grad()
        if number == trouble.STEPS * trouble.ACCUMULATION:
            break


if __name__ == "__main__":
    main()
