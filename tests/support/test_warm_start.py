import os
import subprocess
import sys

PROGRAM = """
import sys, torch, framejit

def scaled(factor):
    def step(x, weight):
        hidden = torch.tanh(x @ weight) * factor
        framejit.graph_break()
        return hidden.softmax(-1)
    return step

action, archive = sys.argv[1:]
if action == "load":
    from llvmlite import binding
    from framejit.support import system
    features = binding.get_host_cpu_features()
    if features.get("avx2"):  # another make of processor, with the same instruction set
        features["sha"] = not features["sha"]
        binding.get_host_cpu_features, binding.get_host_cpu_name = lambda: features, lambda: "broadwell"
    system.l2_cache_bytes = lambda: 3 << 20
    framejit.load_cache(archive)
    from llvmlite.binding import TargetMachine
    from framejit.shapes.probes import KernelProbe
    TargetMachine.emit_object = KernelProbe.result = None  # any use of them fails
x, weight = torch.randn(5, 8), torch.randn(8, 8)
torch.testing.assert_close(framejit.jit(scaled(3.0))(x, weight), scaled(3.0)(x, weight))
if action == "save":
    framejit.save_cache(archive)
print(framejit.stats().graphs, framejit.stats().kernels)
"""


def test_another_machine_compiles_nothing_after_loading_an_archive(tmp_path):
    def run(action):
        environment = os.environ | {"FRAMEJIT_CACHE_DIR": str(tmp_path / action)}
        command = [sys.executable, "-c", PROGRAM, action, tmp_path / "archive"]
        return [int(count) for count in subprocess.check_output(command, env=environment, text=True).split()]

    graphs, kernels = run("save")
    assert graphs == 2 and kernels >= 2
    assert run("load") == [graphs, kernels]
