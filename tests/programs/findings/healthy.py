"""Trainings that look like those of wrong.py, and are right."""

import contextlib
import itertools

import torch
import torch.distributed as dist
from common import RANK, WORLD, data, ddp, epochs, loader, loss_of, network, run, step
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.distributed.tensor import parallel
from torch.utils.data import DataLoader

CASES = {}


def case(function):
    CASES[function.__name__] = function


@case
def accumulation():
    model, optimizer = ddp()
    for count, x in enumerate(epochs(loader(), 40), 1):
        with model.no_sync() if count % 3 else contextlib.nullcontext():
            loss_of(model, x).backward()
        if count % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()


@case
def static_graph_and_two_optimizers():
    model, _ = ddp(static_graph=True)
    optimizers = [torch.optim.Adam(it.parameters()) for it in model.module[::3]]
    for x in epochs(loader()):
        loss_of(model, x).backward()
        for it in optimizers:
            it.step()
            it.zero_grad()


@case
def sharded_optimizer():
    model, _ = ddp()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    for x in epochs(loader()):
        step(loss_of(model, x), optimizer)


@case
def gradients_reduced_by_hand():
    model, optimizer = ddp()
    for x in epochs(loader(), 12):
        optimizer.zero_grad()
        loss_of(model.module, x).backward()
        for it in model.parameters():
            dist.all_reduce(it.grad)
        optimizer.step()


@case
def local_sgd_by_hand():
    for period, bypasses in (200, False), (20, True):
        model, optimizer = ddp()
        for count, x in enumerate(epochs(loader(), 20), 1):
            with contextlib.nullcontext() if bypasses else model.no_sync():
                step(loss_of(model.module if bypasses else model, x), optimizer)
            for it in model.parameters() if count % period == 0 else []:
                dist.all_reduce(it.data)
                it.data /= WORLD


@case
def post_local_sgd():
    model, optimizer = ddp()
    alone, _ = dist.new_subgroups(1)
    state = post_localSGD_hook.PostLocalSGDState(None, alone, start_localSGD_iter=3)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    optimizer = PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(100, warmup_steps=3))
    for x in epochs(loader()):
        step(loss_of(model, x), optimizer)


@case
def join():
    model, optimizer = ddp()
    with model.join():
        for x in itertools.islice(epochs(loader()), 5 + 20 * RANK):
            step(loss_of(model, x), optimizer)


@case
def gan_with_one_seed():
    (maker, makers), (judge, judges) = ddp(nn.Linear(4, 4)), ddp()
    for x in epochs(loader(), 12):
        fake = maker(torch.randn(4, 4))
        step(judge(torch.cat([fake.detach(), -x])).sigmoid().mean(), judges)
        step(-judge.module(fake).sigmoid().mean(), makers)


@case
def skipped_steps():
    (model, optimizer), scaler = ddp(), torch.amp.GradScaler("cpu", init_scale=2.0**127)
    for count, x in enumerate(epochs(loader(), 6)):
        optimizer.zero_grad()
        factor = float("nan") if count % 12 > 8 else 1000
        scaler.scale(loss_of(model, x) * factor).backward()
        scaler.step(optimizer)
        scaler.update()


@case
def evaluations_on_the_same_data():
    (model, optimizer), batches, held_out = ddp(), loader(24), loader(32)
    for count, x in enumerate(epochs(batches, 6)):
        step(loss_of(model, x), optimizer)
        with torch.no_grad():
            sum(loss_of(model.module, x) for (x,) in DataLoader(data(16), 4))
        for (x,) in held_out if count % 2 else []:
            torch.autograd.grad(loss_of(model.module, x.requires_grad_()), x)


@case
def a_sweep_of_single_epochs():
    batches = loader()
    for _ in range(3):
        model, optimizer = ddp()
        for (x,) in batches:
            step(loss_of(model, x), optimizer)


@case
def each_rank_takes_a_part_of_one_batch():
    model, optimizer = ddp(network(dropout=0.5))
    for x in epochs(DataLoader(data(), 8, shuffle=True)):
        step(loss_of(model, x[RANK::WORLD]), optimizer)


@case
def a_part_of_one_batch_with_own_seeds_and_one_loss():
    model, optimizer = ddp(network(dropout=0.5))
    torch.manual_seed(RANK)
    for x in epochs(DataLoader(data(), 8)):
        loss = loss_of(model, x[RANK::WORLD])
        dist.all_reduce(loss.data)
        step(loss, optimizer)


@case
def own_samples_for_shared_prompts():
    model, optimizer = ddp(network(dropout=0.5))
    torch.manual_seed(RANK)
    for x in epochs(DataLoader(data(), 4)):
        step(loss_of(model, x + torch.randn(4)), optimizer)


@case
def gradients_for_each_sample():
    model, optimizer = ddp()
    for x in epochs(loader(), 1):
        torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x)
        step(loss_of(model, x), optimizer)


@case
def one_loss_from_different_data():
    (model, optimizer), rows = ddp(), data().tensors[0]
    for _ in range(10):
        loss = loss_of(model, rows[torch.randint(96, (8,))].chunk(WORLD)[RANK])
        dist.all_reduce(loss.data)
        step(loss, optimizer)


@case
def tensor_parallel():
    plan = {"0": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(network(), init_device_mesh("cpu", (WORLD,)), plan)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x in epochs(DataLoader(data(), 4)):
        step(loss_of(model, x), optimizer)


@case
def pipeline_with_a_ddp_for_each_stage():
    alone, _ = dist.new_subgroups(1)
    model, optimizer = ddp(nn.Linear(4, 4), process_group=alone)
    for x in epochs(DataLoader(data(), 4)):
        optimizer.zero_grad()
        if RANK == 0:
            dist.send((output := model(x)).detach(), 1)
            dist.recv(x, 1)
            output.backward(x)
        else:
            dist.recv(x, 0)
            model(x.requires_grad_()).pow(2).mean().backward()
            dist.send(x.grad, 0)
        optimizer.step()


@case
def an_expert_on_each_rank():
    model = network()
    ignore = nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model
    ignore(model, ["3.weight", "3.bias"])
    model, optimizer = ddp(model)
    for x in epochs(loader(), 12):
        step(loss_of(model, x), optimizer)


run(CASES)
