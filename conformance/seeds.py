"""The command line and the loop that sweeps of random programs share."""

import argparse
import os
import traceback
import warnings
from collections import Counter

import framejit


def parser_for(description, count, backend=None):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--count", type=int, default=count)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    if backend is not None:
        parser.add_argument("--backend", default=backend)
    return parser


def sweep(options, check, show=lambda seed: ""):
    """Gives the exit status. `check(seed)` raises on a difference, and `show(seed)` then gives the program's source.

    Otherwise `check` gives what to add to the tally: a phrase, or a dict of phrases and counts.
    """
    os.environ["FRAMEJIT_STRICT"] = "1"
    warnings.simplefilter("ignore")
    tally, failed, run = Counter(), [], 0
    try:
        for seed in range(options.first, options.first + options.count):
            framejit.reset()
            try:
                outcome = check(seed)
                tally.update([outcome] if isinstance(outcome, str) else outcome)
                tally["graphs compiled"] += framejit.stats().graphs
            except Exception:
                failed.append(seed)
                print(f"seed {seed}:\n{show(seed)}\n{traceback.format_exc(limit=-3)}", flush=True)
            run += 1
    finally:
        print(f"{run - len(failed)} of {run} programs match; failed: {failed or 'none'}")
        print(", ".join(f"{count} {phrase}" for phrase, count in tally.most_common()))
    return int(bool(failed) or not tally["graphs compiled"])
