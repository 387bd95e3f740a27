"""The loop over seeds that sweeps of random programs share."""

import os

import torch


def run_seeds(check, first, count):
    """`check(seed)` raises on a difference, or gives its number of graphs. Gives the totals of graphs and failures."""
    os.environ["FRAMEJIT_STRICT"] = "1"
    torch.set_num_threads(1)
    failures = graphs = 0
    for seed in range(first, first + count):
        try:
            graphs += check(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error).splitlines()[0][:300]}", flush=True)
    return graphs, failures
