import csv
import importlib
import subprocess
import sys
from unittest import mock

import pytest
import torch

from benchmarks import catalog, chart, contenders, report, worker
from benchmarks.jobs import Job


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
    if group in ("model", "dynamic", "generate", "narrow"):
        pytest.importorskip("transformers")
    module = importlib.import_module(f"benchmarks.workloads.{group}")
    assert [name for name in catalog.GROUPS[group] if not hasattr(module, name.replace("-", "_"))] == []


def test_wrong_results_are_caught():
    worker.check("rival", [[torch.tensor([1.0, 100.01])]], [[torch.tensor([1.0, 100.0])]])
    for wrong, right in [([1.0, 101.0], [1.0, 100.0]), ([float("nan")], [1.0]), ([10_001], [10_000])]:
        with pytest.raises(AssertionError, match="rival differs"):
            worker.check("rival", [[torch.tensor(wrong)]], [[torch.tensor(right)]])


def test_a_training_step_that_leaves_the_weights_alone_is_caught(monkeypatch):
    def wrap(contender, case, step):
        def without_optimizer(*batch):
            with mock.patch.object(torch.optim.AdamW, "step"):
                return step(*batch)

        return step if contender == "eager" else without_optimizer

    monkeypatch.setattr(contenders, "wrap", wrap)
    with pytest.raises(AssertionError, match="framejit moves the weights"):
        worker.measure(Job("train", "mlp-adamw", ["framejit", "eager"], 1, "cpu", True))


def test_the_readmes_chart_is_drawn_from_the_committed_results():
    assert chart.draw(chart.RESULTS) == chart.CHART.read_text(encoding="utf-8")
    assert set(chart.speeds(chart.RESULTS)) == set(chart.TITLES)


def test_a_groups_figure_is_a_geometric_mean():
    latencies = {("multiply-add", "eager"): 8, ("policy-mlp", "eager"): 2}
    rows = [
        {"group": "call", "workload": workload, "contender": name, "latency_s": latencies.get((workload, name), 1)}
        for workload in catalog.GROUPS["call"]
        for name in ("eager", "framejit")
    ]
    assert report.advantage(rows, "call", "eager") == pytest.approx(4)
    assert report.advantage(rows, "call", "torch.compile") is None
