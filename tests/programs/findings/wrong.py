"""Trainings that run and are wrong. A comment marks the line that each finding must name."""

import gc
import time

import torch
from common import RANK, data, ddp, epochs, loader, loss_of, network, run, step
from torch.utils.data import DataLoader


def bypass():
    model, optimizer = ddp()
    for x in epochs(loader()):
        loss_of(model.module, x).backward()
        torch.distributed.all_reduce(torch.ones(1))
        optimizer.step()  # bypass
        optimizer.zero_grad()


def late_bypass_of_one_model():
    (model, optimizer), (other, its_optimizer) = ddp(), ddp()
    for count, x in enumerate(epochs(loader(), 30)):
        (loss_of(model if count < 30 else model.module, x) + loss_of(other, x)).backward()
        for it in optimizer, its_optimizer:
            it.step()  # late_bypass_of_one_model
            it.zero_grad()


def no_sampler():
    model, optimizer = ddp()
    for (x,) in DataLoader(data(), 4, shuffle=True):  # no_sampler
        step(loss_of(model, x), optimizer)


def no_sampler_with_own_seeds():
    model, optimizer = ddp(network(dropout=0.5))
    torch.manual_seed(RANK)
    for (x,) in DataLoader(data(), 4, num_workers=1):  # no_sampler_with_own_seeds
        step(loss_of(model, x), optimizer)


def one_seed_and_no_loader():
    model, optimizer = ddp(torch.nn.Sequential(network(), torch.nn.BatchNorm1d(2)))
    rows = data().tensors[0]
    for _ in range(10):
        loss_of(model, rows[torch.randint(96, (4,))]).backward()  # one_seed_and_no_loader
        optimizer.step()


def no_sampler_under_fsdp2():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for (x,) in DataLoader(data(), 4):  # no_sampler_under_fsdp2
        step(loss_of(model, x), optimizer)


def no_set_epoch():
    (model, optimizer), batches = ddp(), loader()
    for _ in range(3):
        for (x,) in batches:  # no_set_epoch
            step(loss_of(model, x), optimizer)
        with torch.no_grad():
            sum(loss_of(model, x) for (x,) in loader(16))


def no_set_epoch_with_workers():
    (model, optimizer), batches = ddp(), loader(num_workers=1, persistent_workers=True)
    for _ in range(2):
        for _, (x,) in zip(range(5), batches):  # no_set_epoch_with_workers
            step(loss_of(model, x), optimizer)


def nan():
    model, optimizer = ddp()
    for count, x in enumerate(epochs(loader()), 1):
        optimizer.zero_grad()
        loss_of(model, x * (float("nan") if count == 7 else 1)).backward()  # nan
        optimizer.step()


def nan_that_a_scaler_skips_for_ever():
    (model, optimizer), scaler = ddp(), torch.amp.GradScaler("cpu")
    for x in epochs(loader(), 12):
        scaler.scale(
            loss_of(model, x) * float("nan")
        ).backward()  # nan_that_a_scaler_skips_for_ever
        scaler.step(optimizer)
        scaler.update()


def dropped_wrapper_and_clipping():
    optimizer = ddp(bare := network())[1]
    gc.collect()
    for x in epochs(loader()):
        loss_of(bare, x).backward()
        optimizer.step()  # dropped_wrapper_and_clipping
        for it in bare.parameters():
            it.data.mul_(0.99)


def no_set_epoch_for_two_loaders():
    (model, optimizer), batches = ddp(), [loader(), loader(64)]
    for _ in range(2):
        for (x,), (y,) in zip(*batches):  # no_set_epoch_for_two_loaders
            step(loss_of(model, x + y), optimizer)


def nan_in_one_of_two():
    (model, optimizer), (other, its_optimizer) = ddp(), ddp()
    for x in epochs(loader()):
        step(loss_of(model, x), optimizer)
        loss_of(other, x * float("nan")).backward()  # nan_in_one_of_two
        its_optimizer.step()


def wait():
    time.sleep(600)


run(globals())
