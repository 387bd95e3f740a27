"""Runs each measurement in a process of its own."""

from __future__ import annotations

import compileall
import dataclasses
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import catalog

RESULTS = Path(__file__).parent / "results"
_SMALL_SIZES = {"layers": 20, "loop": 100}

Row = dict[str, Any]


class JobFailed(Exception):
    pass


@dataclass(frozen=True)
class Job:
    group: str
    workload: str
    contenders: list[str]  # the first one's first call is the first thing to run
    rounds: int  # with none, only that call is made
    device: str
    from_configs: bool
    llama_bench: str | None = None


def compile_bytecode() -> None:
    """pip has done this for torch, but does not for an editable install, whose start-up would then be slower."""
    package = importlib.util.find_spec("framejit")
    if package is not None and package.origin is not None:
        compileall.compile_dir(Path(package.origin).parent, quiet=2)


def _run(module: str, request: object, caches: Path) -> Any:
    caches.mkdir(0o700, parents=True, exist_ok=True)
    environment = os.environ | {
        "FRAMEJIT_CACHE_DIR": str(caches / "framejit"),
        "FRAMEJIT_STRICT": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "CI": "true",  # OpenVINO then sends no usage statistics
        "TMPDIR": str(caches),  # torch.compile keeps its precompiled headers there
    }
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer.json")
        command = [sys.executable, "-m", f"benchmarks.{module}", json.dumps(request), answer]
        process = subprocess.run(command, env=environment, cwd=RESULTS.parents[1], capture_output=True, text=True)
        if process.returncode:
            raise JobFailed(f"exit status {process.returncode}\n{process.stderr[-4000:]}")
        return json.loads(answer.read_text())


def _work(job: Job, caches: Path) -> dict[str, Row]:
    return _run("worker", dataclasses.asdict(job), caches)


def measure_workload(job: Job, with_cold_runs: bool) -> list[Row]:
    """A row for each contender. Without cold runs, the compilers keep their caches from one run to the next."""
    if with_cold_runs and job.group in catalog.GROUPS_WITH_COLD_RUNS:
        with tempfile.TemporaryDirectory(prefix="framejit-benchmark-") as caches:
            figures = _from_cold(job, Path(caches))
    else:
        figures = _work(job, RESULTS / "caches")
    eager = figures[catalog.EAGER]
    for row in figures.values():
        if "latency_s" not in row:
            continue
        row.pop("first_result_s", None)
        row["speedup"] = eager["latency_s"] / row["latency_s"]
        if row.get("peak_bytes") is not None and (eager["peak_bytes"] or 0) > 1 << 20:  # less is lost in noise
            row["memory_ratio"] = row["peak_bytes"] / eager["peak_bytes"]
    return [{"group": job.group, "workload": job.workload, "contender": name, **row} for name, row in figures.items()]


def _from_cold(job: Job, caches: Path) -> dict[str, Row]:
    def first_result(name: str) -> float:
        return _work(dataclasses.replace(job, contenders=[name], rounds=0), caches)[name]["first_result_s"]

    compilers = [name for name in job.contenders if name in catalog.COMPILERS]
    cold = {name: first_result(name) for name in compilers}
    figures = _work(job, caches)
    for name in compilers:
        # The steady process began as a warm start of its first contender.
        warm = figures[name].get("first_result_s") if name == job.contenders[0] else first_result(name)
        figures[name] |= {"cold_s": cold[name], "warm_s": warm}
    return figures


def measure_startup(workload: str) -> Iterator[Row]:
    """Rows with a `ratio` of `measured` to `base`."""

    def run(size: int) -> Row:
        with tempfile.TemporaryDirectory(prefix="framejit-benchmark-") as caches:
            return _run("startup", [workload, size], Path(caches))

    def row(what: str, measured: float, base: float) -> Row:
        return {"group": "startup", "workload": what, "measured": measured, "base": base, "ratio": measured / base}

    if workload == "import":
        runs = [run(0) for _ in range(3)]
        medians = {name: statistics.median(times[name] for times in runs) for name in runs[0]}
        yield row("import framejit against import torch, s", medians["framejit"], medians["torch"])
        yield row("the same, with a function decorated, s", medians["jit"], medians["torch"])
        return
    if workload == "first-requests":
        with tempfile.TemporaryDirectory(prefix="framejit-benchmark-") as caches:
            for cache in ("cold", "warm"):
                times = _run("startup", [workload, 0], Path(caches))
                yield row(f"three first requests, {cache}, against later ones, s", times["first"], times["compiled"])
        return
    size = _SMALL_SIZES[workload]
    small, large = run(size), run(10 * size)
    what = f"{workload}: {10 * size} against {size}"
    yield row(f"{what}, compile time, s", large["seconds"], small["seconds"])
    if small["bytes"]:
        yield row(f"{what}, memory, MB", large["bytes"] / 1e6, small["bytes"] / 1e6)
