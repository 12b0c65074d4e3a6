"""Ways to write a loop. Each is cut off at several steps, and must end as if it had not been."""

import tempfile

import paceline
import torch
from paceline._loop.schedule import Schedule
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

Schedule.is_due = lambda _: True
points = torch.randn(32, 4)


def shuffled(**options):
    return DataLoader(points, 4, shuffle=True, **options)


def with_validation_inside(loop, model, learn):
    for _ in loop.epochs(3):
        for x in loop.batches(shuffled()):
            learn(x)
            if loop.step % 3 == 0:
                with torch.no_grad():
                    list(map(model, loop.batches(shuffled())))


def zipped(loop, _, learn):
    for _ in loop.epochs(3):
        for x, y in zip(loop.batches(shuffled()), loop.batches(shuffled())):
            learn(x + 2 * y)


def shuffled_by_hand(loop, _, learn):
    for _ in loop.epochs(3):
        for rows in loop.batches(torch.randperm(32).split(4)):
            learn(points[rows])


def changed_at_an_epochs_top(loop, model, learn):
    for epoch in loop.epochs(3):
        model.weight.data.mul_(0.5)
        if epoch == 0:
            model.bias.requires_grad_(False)
        for x in loop.batches(shuffled()):
            learn(x)


def fetched_ahead(loop, _, learn):
    def forever():
        for _ in loop.epochs(10**9):
            yield from loop.batches(shuffled())

    batches = forever()
    x = next(batches)
    for _ in loop.steps(24):
        learn(x)
        x = next(batches)


def left_under_a_bar(loop, _, learn):
    bar = tqdm(loop.epochs(9), mininterval=99)
    for epoch in bar:
        for x in loop.batches(shuffled()):
            learn(x)
        if epoch == 2:
            break
    torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1).step()


def run(style, folder, last=None):
    torch.manual_seed(0)
    model = nn.LazyLinear(1) if style is zipped else nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    loop = paceline.Loop(folder, model=model, optimizer=optimizer)

    def learn(x):
        if loop.step == last:
            raise InterruptedError
        optimizer.zero_grad()
        model(nn.functional.dropout(x)).square().mean().backward()
        optimizer.step()

    try:
        style(loop, model, learn)
    except InterruptedError:
        return None
    return loop.step, [it.tolist() for it in model.parameters()]


STYLES = [with_validation_inside, zipped, shuffled_by_hand, changed_at_an_epochs_top]
for style in [*STYLES, fetched_ahead, left_under_a_bar]:
    expected, folder = run(style, tempfile.mkdtemp()), tempfile.mkdtemp()
    for last in [3, 7, 8, 12, 15]:
        assert run(style, folder, last) is None
    print(style.__name__, "is exact" if run(style, folder) == expected else "is WRONG")
