import functools
import json
import os
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import rich.console
import torch

import framejit
from framejit.__main__ import main

jit = functools.partial(framejit.jit, backend="eager")
X = torch.arange(4.0)


def clip(x):
    if x.max() > 1:  # <script>alert("é")</script> [bold]
        return x[None] / 2
    return x


def step(x):
    return clip(x.sin() * 3).cos()


def test_explain_says_where_why_and_how_to_fix():
    report = framejit.explain(jit(step, fullgraph=True), X)
    (cause,) = report.breaks
    assert (cause.kind, cause.filename, cause.lineno) == ("tensor-branch", __file__, clip.__code__.co_firstlineno + 1)
    assert next(frame.function for frame in cause.stack) == "step"
    assert len(report.graphs) == 2
    assert any(guard.startswith("x is a Tensor of torch.float32 on cpu, shape (4)") for guard in report.guards)
    text = str(report)
    for words in ("2 graphs, 1 break", "if x.max() > 1:", cause.reason, cause.fix, "in step", "compile time"):
        assert words in text
    assert len(text.splitlines()) <= 24


def test_explain_calls_once_and_leaves_the_callable_alone():
    calls = []
    fast = jit(lambda x, target: calls.append(target) or x + 1)
    assert len(framejit.explain(fast, X, target=5).graphs) == 1
    assert (calls, framejit.stats(fast).graphs) == ([5], 0)


def test_explain_counts_the_operators_that_ran_eagerly():
    @framejit.disable
    def outside(x):
        return x.softmax(0) + 1

    def function(x):
        for _ in range(3):
            x = outside(x.exp())
        return x

    report = framejit.explain(function, X)
    assert (report.compiled_operators, report.eager_operators) == (3, 6)
    assert "3 of 9 tensor operators (33%)" in str(report)
    assert framejit.explain(torch.nn.Linear(4, 4), X).compiled_share == 1


def test_one_entry_for_each_cause():
    fast = jit(lambda x: step(x))
    fast(X), fast(X.double())
    report = framejit.report(fast)
    assert [cause.count for cause in report.breaks] == [2]
    assert "x.dtype changed from torch.float32 to torch.float64" in str(report)
    assert framejit.report(fast).cache_hits == report.cache_hits


def test_rich_takes_no_user_text_for_markup():
    console = rich.console.Console(record=True, width=200)
    console.print(framejit.explain(step, X))
    assert "[bold]" in console.export_text()


def test_json(tmp_path):
    report = framejit.explain(step, X)
    data = json.loads(report.to_json(tmp_path / "report.json"))
    assert data == json.loads((tmp_path / "report.json").read_text())
    assert data["breaks"][0]["kind"] == "tensor-branch"
    assert data["graphs"][0]["kernels"][0]["source"] == report.kernels[0].source


def test_page_is_self_contained_and_escaped(tmp_path):
    tags, texts = [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.extend([tag, *dict(attributes)])

        def handle_data(self, data):
            texts.append(data)

    report = framejit.explain(step, X)
    report.to_html(tmp_path / "résumé 1.html")
    Reader().feed((tmp_path / "résumé 1.html").read_text(encoding="utf-8"))
    assert not {"script", "link", "src", "href"} & set(tags)
    for shown in ('<script>alert("é")</script>', "return x[None] / 2", report.graphs[0].code, report.kernels[0].source):
        assert any(shown in text for text in texts)


def test_bench():
    timing = framejit.bench(step, X)
    assert min(timing.eager_seconds, timing.jitted_seconds, timing.compile_seconds) > 0
    assert "Compiling took" in str(timing)
    assert type(timing)("f", 3.0, 1.0, 9.0).break_even_calls == 5
    assert "never pays off" in str(type(timing)("f", 1.0, 3.0, 9.0))


SCRIPT = """# coding: latin-1
import atexit, os, pickle, sys, torch, framejit, beside

def main():
    fast = framejit.jit(lambda x: print(x + 1) or x * 2, backend="eager")  # é
    fast(torch.ones(1))
    framejit.jit(torch.nn.ReLU(), backend="eager")(torch.ones(1))

if __name__ == "__main__":
    main()
    print(sys.argv[1:])
    os.chdir("..")
    atexit.register(lambda: print("pickled", pickle.dumps(main)[:1]) or sys.stdout.close())
    sys.exit(3)
"""


def test_command_line_explains_an_unmodified_script(tmp_path):
    folder = tmp_path / "my café"
    folder.mkdir()
    (folder / "beside.py").touch()
    (folder / "train.py").write_bytes(SCRIPT.replace("\n", "\r\n").encode("latin-1"))
    command = [sys.executable, "-m", "framejit", "explain", "--json", "out.json", "--html", "out.html"]
    environment = os.environ | {"PYTHONPATH": os.path.dirname(framejit.__path__[0]), "PYTHONIOENCODING": "utf-8"}
    result = subprocess.run(
        [*command, "my café/train.py", "--", "--json", "x"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        encoding="utf-8",
    )
    assert result.returncode == 3, result.stderr
    for words in ("['--', '--json', 'x']", "pickled", "[side-effect]", "# é", "ReLU: 1 graph, 0 breaks"):
        assert words in result.stdout
    assert len(json.loads((tmp_path / "out.json").read_text())) == 2
    assert "side-effect" in (tmp_path / "out.html").read_text(encoding="utf-8")


def test_command_line_refuses_bad_paths(capsys):
    for arguments in (["explain", "absent.py"], ["explain", "--html", __file__, __file__]):
        with pytest.raises(SystemExit, match="2"):
            main(arguments)
    errors = capsys.readouterr().err
    assert "there is no script absent.py" in errors
    assert "cannot write a report" in errors


def test_command_line_shows_and_clears_the_cache(tmp_path, monkeypatch, capsys):
    from framejit.support import cache

    monkeypatch.setenv("FRAMEJIT_CACHE_DIR", str(tmp_path))
    cache.put("kernel", "key", b"data")
    for action in ("info", "clear", "info"):
        main(["cache", action])
    shown = capsys.readouterr().out
    assert shown.index("1 kernel") < shown.index("Removed 1") < shown.index("entries  none")


def test_bench_times_eager_also_where_the_jit_is_further_in():
    module, runs = torch.nn.ReLU(), []
    module.forward = framejit.jit(lambda x: runs.append(torch.compiler.is_compiling()) or x + 1)
    framejit.bench(module, torch.ones(2))
    assert abs(runs.count(True) - runs.count(False)) <= 1 < len(runs)


@pytest.mark.parametrize(
    ("name", "value"),
    [("FRAMEJIT_CACHE_MB", "1.5"), ("FRAMEJIT_LOG", "graph_breaks"), ("FRAMEJIT_CACHE_DIR", "~nobody-9/x")],
)
def test_a_bad_setting_is_an_error_that_names_it(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    framejit.reset()
    with pytest.raises(ValueError, match=name):
        framejit.jit(lambda x: x + 1)(torch.ones(2))
