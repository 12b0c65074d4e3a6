"""A worker that times saves, loads and listings. Each is made with the hook and without, in turns.

It writes the medians to the file `times`, in microseconds.
"""

import glob
import json
import os
import statistics
import time

import torch

FILES, ROUNDS = 3000, {64: 1000, 250_000: 200, 5_000_000: 100, 50_000_000: 20}
optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1)
results = {}


def measure(name, function, arguments, rounds, steps=True):
    """`arguments` gets a folder and the round's number."""
    ways = {"hook": function, "none": getattr(function, "__wrapped__", function)}
    times = {way: [] for way in ways}
    for number in range(rounds):
        # Whichever comes second finds the caches warm, and the disk busy.
        for way in sorted(ways, reverse=number % 2):
            if steps:
                optimizer.step()
            given, began = arguments(way, number), time.perf_counter()
            ways[way](*given)
            times[way].append(time.perf_counter() - began)
    results[name] = {way: 1e6 * statistics.median(its) for way, its in times.items()}


def measure_saves(size, rounds):
    state, words = torch.ones(size), f"{size * 4:,} bytes"
    new, again = (
        lambda way, number: (state, f"{way}/ckpt-{size}-{number}.pt"),
        lambda way, _: (state, f"{way}/last.pt"),
    )
    measure(f"Save {words} to a new file", torch.save, new, rounds)
    for it in glob.glob("*/ckpt-*"):
        os.remove(it)
    measure(f"Save {words} over the last", torch.save, again, rounds)
    measure(f"Load {words}", torch.load, lambda way, _: [f"{way}/last.pt"], rounds)


os.mkdir("hook"), os.mkdir("none")
optimizer.step()
measure(
    f"Save one of {FILES:,} small files, with no step",
    torch.save,
    lambda way, number: (torch.ones(64), f"{way}/features-{number}.pt"),
    FILES,
    steps=False,
)
measure(f"List {FILES:,} files", os.listdir, lambda way, _: [way], 200)
for size, rounds in ROUNDS.items():
    measure_saves(size, rounds)
with open("times", "w") as file:
    json.dump(results, file)
