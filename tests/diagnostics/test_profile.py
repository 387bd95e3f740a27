import pytest
import torch

import framejit
from framejit.diagnostics.profile import BACKWARD, OUTSIDE


def mixed(x, weight):
    hidden = x @ weight
    scaled = hidden.softmax(-1) * 2
    return torch.linalg.svdvals(scaled)  # <b>


def test_time_is_listed_by_line_and_kernel(tmp_path):
    profile = framejit.profile(mixed, torch.randn(64, 64), torch.randn(64, 64))
    first = mixed.__code__.co_firstlineno
    timed = [line for line in profile.lines if line.location != OUTSIDE]
    assert sorted(line.location.lineno - first for line in timed) == [1, 2, 3]
    assert all(line.eager_seconds > 0 and line.jitted_seconds > 0 for line in timed)
    lines = {kernel.name: [at.lineno - first for at in kernel.locations] for kernel in profile.kernels}
    assert lines["mm"] == [1] and [at for name, at in lines.items() if "svd" in name] == [[3]]
    assert all(kernel.launches == 1 for kernel in profile.kernels if kernel.locations)
    assert "hidden = x @ weight" in str(profile) and "By kernel" in str(profile)
    assert "&lt;b&gt;" in profile.to_html(tmp_path / "profile.html") == (tmp_path / "profile.html").read_text()
    assert not torch.autograd.profiler._is_profiler_enabled


def test_the_backward_and_uncompiled_operators_have_rows():
    def step(x):
        x.sin().sum().backward()
        framejit.disable(torch.cos)(x)

    lines = {line.location: line for line in framejit.profile(step, torch.randn(99, requires_grad=True)).lines}
    assert (
        lines[BACKWARD].eager_seconds > 0 and lines[BACKWARD].jitted_seconds > 0 and lines[OUTSIDE].jitted_seconds > 0
    )


def test_a_profile_leaves_no_label_in_later_programs():
    framejit.profile(mixed, *torch.randn(2, 9, 9))
    fast = framejit.jit(mixed)
    with torch.profiler.profile() as running:
        fast(*torch.randn(2, 9, 9))
        with pytest.raises(RuntimeError, match="running already"):
            framejit.profile(mixed, *torch.randn(2, 9, 9))
    names = {event.name for event in running.events()}
    assert "matmul" in names and not any("@" in name for name in names)


def test_an_error_stops_the_profiler():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        framejit.profile(mixed, torch.ones(2, 3), torch.ones(2, 3))
    assert framejit.explain(torch.sin, torch.ones(2)).eager_operators == 0


def test_explain_says_when_to_expect_no_gain():
    x = torch.randn(400, 400)
    report = framejit.explain(torch.linalg.svdvals, x)
    assert report.expects_gain is False and "svd" in next(iter(report.aten_shares))
    assert "expect no gain" in str(report) and "time in ATen" in report.to_html()
    assert "nothing was compiled" in str(framejit.explain(lambda x: framejit.disable(torch.cos)(x), x))
    assert framejit.explain(lambda x: x.sin() * 2, x).expects_gain


def test_a_callable_that_compiles_no_more_is_profiled_afresh():
    frozen = framejit.jit(lambda x: x.sin() * 2, on_miss="raise")
    assert any(kernel.locations for kernel in framejit.profile(frozen, torch.ones(99)).kernels)
