import pytest

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def _generated_code_ran(request, monkeypatch):
    """On a GPU, falling back to ATen or replaying in CPython would pass every comparison with eager."""
    if not request.node.get_closest_marker("cuda") or "no_kernels_here" in request.fixturenames:
        yield
        return
    from framejit.compiler.gpu import devices, launcher
    from framejit.frames.recovery import Recovery
    from tests.helpers.gpu import real_gpu

    assert devices._failed_self_test(real_gpu().device) is None
    launches, failures, call, plan = [], [], launcher.Launcher.__call__, Recovery.plan
    monkeypatch.setattr(launcher.Launcher, "__call__", lambda *args: launches.append(1) or call(*args))
    monkeypatch.setattr(Recovery, "plan", lambda *args: failures.append(repr(args[1])) or plan(*args))
    yield
    assert launches and not failures


@pytest.fixture
def no_kernels_here():
    """For a test whose kernels run in another process."""
