import csv
import importlib
import subprocess
import sys

import pytest
import torch

from benchmarks import catalog, report, worker


def benchmark(*arguments):
    return subprocess.run([sys.executable, "-m", "benchmarks", *arguments], capture_output=True, text=True)


def test_a_run_prints_a_table_writes_csv_and_fails_below_the_target(tmp_path):
    path = tmp_path / "figures.csv"
    run = benchmark("multiply-add", "--contenders=framejit", "--rounds=1", f"--csv={path}", "--min-speedup=1e6")
    assert run.returncode == 1 and "call is" in run.stderr, run.stderr
    assert all(heading in run.stdout for heading in ("× eager", "latency", "cold, s", "warm, s"))
    ours, eager = csv.DictReader(path.read_text().splitlines())
    assert (ours["contender"], ours["graphs"], eager["speedup"]) == ("framejit", "1", "1.0")


def test_an_unknown_name_lists_the_known_ones():
    run = benchmark("gpt5")
    assert run.returncode == 2 and "smollm2" in run.stderr


@pytest.mark.parametrize("group", [group for group in catalog.GROUPS if group != "startup"])
def test_every_listed_workload_exists(group):
    module = importlib.import_module(f"benchmarks.workloads.{group}")
    assert {name.replace("-", "_") for name in catalog.GROUPS[group]} <= set(vars(module))


def test_wrong_results_are_caught():
    worker.check("rival", [[torch.tensor([1.0, 100.01])]], [[torch.tensor([1.0, 100.0])]])
    for wrong, right in [([1.0, 101.0], [1.0, 100.0]), ([float("nan")], [1.0]), ([10_001], [10_000])]:
        with pytest.raises(AssertionError, match="rival differs"):
            worker.check("rival", [[torch.tensor(wrong)]], [[torch.tensor(right)]])


def test_a_groups_figure_is_a_geometric_mean():
    latencies = {("multiply-add", "eager"): 8, ("policy-mlp", "eager"): 2}
    rows = [
        {"group": "call", "workload": workload, "contender": name, "latency_s": latencies.get((workload, name), 1)}
        for workload in catalog.GROUPS["call"]
        for name in ("eager", "framejit")
    ]
    assert report.advantage(rows, "call", "eager") == pytest.approx(4)
    assert report.advantage(rows, "call", "torch.compile") is None
