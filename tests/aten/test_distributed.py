import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
JOBS = [
    "jit_inside_ddp",
    "jit_outside_ddp",
    "buckets_overlap_the_backward",
    "jit_inside_fsdp",
    "jit_outside_fsdp",
    "functional_collectives",
    "failure_on_one_rank_repeats_no_collective",
    "dtensor_operators",
    "tensor_and_sequence_parallelism",
    "context_parallelism",
]


@pytest.mark.skipif(not torch.distributed.is_available(), reason="torch was built without torch.distributed")
def test_two_processes_match_uncompiled_training():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    finished = subprocess.run(
        [sys.executable, *torchrun, "-m", "tests.helpers.distributed_jobs", *JOBS],
        cwd=ROOT,
        env=os.environ | loopback,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert finished.stdout.splitlines() == [f"passed {job}" for job in JOBS], finished.stderr[-4000:]
