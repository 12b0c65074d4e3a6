"""Rank 1 gets stuck where its own thread's stack does not show it, or beside a helper process."""

import queue
import sys
import threading
import time

import torch
import torch.distributed as dist


def get_stuck():
    if dist.get_rank() == 1:
        print("stuck", flush=True)
        time.sleep(600)


def rows():
    for count in range(1000):
        if count == 40:
            get_stuck()
        yield {"x": [float(count)] * 4}


class Net(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).mean()}


def in_a_stream():
    import datasets
    from transformers import Trainer, TrainingArguments

    parts = [datasets.IterableDataset.from_generator(rows) for _ in range(2)]
    arguments = TrainingArguments(
        "out",
        max_steps=99,
        use_cpu=True,
        report_to=[],
        accelerator_config={"dispatch_batches": False},
    )
    Trainer(Net(4, 1), arguments, train_dataset=datasets.interleave_datasets(parts)).train()


def in_a_prefetcher_beside_another_thread():
    model, ahead = torch.nn.parallel.DistributedDataParallel(Net(4, 1)), queue.Queue(2)
    for work in lambda: [ahead.put(it) for it in rows()], lambda: time.sleep(600):
        threading.Thread(target=work, daemon=True).start()

    class Batches:
        def __iter__(self):
            while True:
                yield torch.tensor(ahead.get()["x"])

    for x in Batches():
        model(x)["loss"].backward()


def beside_dcps_helper():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

    model = torch.nn.parallel.DistributedDataParallel(Net(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(20):
        model(torch.ones(4) * dist.get_rank())["loss"].backward()
        optimizer.step()
        if step == 5:
            kind = AsyncCheckpointerType.PROCESS
            dcp.async_save(
                model.state_dict(), checkpoint_id="out", async_checkpointer_type=kind
            ).result()
        if step == 10:
            get_stuck()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]]()
