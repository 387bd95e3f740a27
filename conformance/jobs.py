"""The command line of the sweeps that run whole jobs on other people's packages, plainly and jitted."""

from __future__ import annotations

import argparse
import os
import traceback
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import framejit

Jit = Callable[[Any], Any]


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("-k", nargs="+", default=[""], help="only the jobs whose name contains one of these")
    parser.add_argument("--backend", default="native")
    return parser


def run_jobs(jobs: Mapping[str, Any], check: Callable[[Any, Jit], str | None], options: argparse.Namespace) -> int:
    """`check` raises unless a job agrees with eager, and may give a remark. Returns the exit status."""
    os.environ["FRAMEJIT_STRICT"] = "1"
    warnings.simplefilter("ignore")
    names, failed = [name for name in jobs if any(word in name for word in options.k)], 0
    for name in names:
        try:
            print(f"ok   {name}: {_outcome(jobs[name], check, options.backend)}", flush=True)
        except Exception:
            failed += 1
            print(f"FAIL {name}\n{traceback.format_exc()}", flush=True)
    print(f"{len(names) - failed} of {len(names)} jobs agree with eager")
    return int(failed > 0 or not names)


def _outcome(job: Any, check: Callable[[Any, Jit], str | None], backend: str) -> str:
    framejit.reset()
    jitted: list[Any] = []

    def jit(target: Any) -> Any:
        jitted.append(framejit.jit(target, backend=backend))
        return jitted[-1]

    remark, stats = check(job, jit), framejit.stats()
    assert stats.graphs, "nothing was compiled"
    counts = f"{stats.graphs} graphs, {stats.breaks} breaks, {stats.recompiles} recompiles"
    causes = dict.fromkeys(cause for target in jitted for cause in framejit.report(target).breaks)
    lines = [f"{os.path.basename(cause.filename)}:{cause.lineno} [{cause.kind}] {cause.reason}" for cause in causes]
    return "\n       ".join([f"{counts}, {remark}" if remark else counts, *lines])
