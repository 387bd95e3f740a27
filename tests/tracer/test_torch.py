"""The torch side of tracing: modules, modes, data-dependent values and operators that take functions."""

import copy
import pickle
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.associative_scan import associative_scan
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import framejit
from tests.helpers.differential import Differential, assert_same, outcome, scenario, traces_whole
from tests.helpers.forks import in_forked_child

X = torch.linspace(-1, 2, 4)


def test_nodes_carry_the_users_line():
    graphs = []
    framejit.jit(lambda x: F.relu(x) + 1, backend=lambda module, inputs: graphs.append(module) or module)(X)
    places = {node.meta["location"].filename for node in graphs[0].graph.nodes if node.op.startswith("call")}
    assert places == {__file__}


@pytest.mark.parametrize(
    "module",
    [
        nn.LSTM(4, 3, num_layers=2),
        nn.GRU(4, 3, bidirectional=True),
        nn.RNNCell(4, 3),
        parametrizations.weight_norm(nn.Linear(4, 3)),
        nn.TransformerEncoderLayer(4, 2, 8),
        nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.PReLU()),
    ],
    ids=lambda module: type(module).__name__,
)
def test_module_traces_whole(module):
    traces_whole(lambda x: module(x), torch.randn(5, 4))


def test_slicing_a_module_list_traces_after_torch_compile_has_run():
    torch.compile(torch.sin, backend="eager")(X)
    layers = nn.ModuleList([nn.Tanh(), nn.ReLU()])
    traces_whole(lambda x: [layer(x) for layer in layers[:1]], X)


def test_python_types_serve_as_dtypes():
    traces_whole(lambda x: (x.to(int), torch.zeros(2, dtype=bool), x.sum(dtype=float)), X)


def test_mode_changes_stay_in_one_graph():
    weight = torch.ones(4, 4, requires_grad=True)

    def mixed(x):
        with torch.no_grad():
            frozen = x @ weight
            with torch.enable_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
                low = x @ weight
        return frozen, low, x @ weight

    traces_whole(mixed, X)


def test_inference_mode_around_a_whole_function():
    traces_whole(torch.inference_mode()(lambda x: x + 1), X)
    assert not torch.is_inference_mode_enabled()


def test_the_default_device_is_traced_and_guarded():
    fast = framejit.jit(lambda: torch.ones(2) + torch.arange(2), fullgraph=True)
    for device in ("meta", "cpu", "meta"):
        with torch.device(device):
            assert fast().device.type == device
    assert fast().tolist() == [1, 2]
    assert framejit.stats(fast).graphs == 3


def test_a_device_context_inside_traced_code():
    def make(x):
        with torch.device("meta"):
            shell = torch.ones(2)
        return shell.is_meta, x + torch.ones(4)

    Differential(make).check(X)


def test_autocast_keeps_no_stale_weights():
    layer = nn.Linear(4, 4)
    run = Differential(torch.autocast("cpu")(lambda x: layer(x)))
    run.check(X)
    layer.weight.data.add_(1)
    run.check(X, new_graphs=0)


def test_data_dependent_numbers_and_sizes_stay_in_the_graph():
    def select(x, count):
        kept = x[x > 0]
        n = count.item()
        torch._check(n >= 0)
        return kept.sum() / max(kept.shape[0], 1), x[:n] * float(x.max()), round(x.mean().item() ** 2, 2), x.tolist()

    run = Differential(select, fullgraph=True)
    run.check(X, torch.tensor(2), new_graphs=1)
    run.check(-X, torch.tensor(3), new_graphs=0)


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_an_assert_on_data_stays_in_the_graph(backend):
    namespace = {}
    exec("def root(x):\n assert x.min() >= 0, 'low'\n assert not x.max().item() > 9\n return x.sqrt()", namespace)
    run = Differential(namespace["root"], backend, fullgraph=True)
    for x in (X + 1, X, X + 20):
        run.check(x)
    assert run.stats.graphs == 1


@pytest.mark.parametrize("backend", ["eager", "native"])
def test_shapes_that_depend_on_data_compare_without_a_break(backend):
    def compare(x, y):
        a, b = x[x > 0][:, None], y[y > 0][:, None]
        return a.shape == b.shape, a.shape != b.shape, not len(a)

    run = Differential(compare, backend, fullgraph=True)
    assert [run.check(X, y)[0] for y in (X * 3, -X, X * 2)] == [True, False, True]
    assert run.stats.graphs == 1


def test_a_backend_without_symbolic_sizes_gets_static_graphs():
    run = Differential(lambda x: (x * 2)[x > 0] + 1, backend=lambda module, inputs: module)
    run.check(X, new_graphs=2)
    assert run.break_kinds == ["tensor-data"]


def test_only_the_users_code_is_told_that_it_is_compiled():
    fast = framejit.jit(
        lambda x: (x + 1, torch.compiler.is_compiling(), torch.compiler.is_exporting()), backend="eager"
    )
    assert fast(X)[1:] == (True, False)


def test_a_subclass_keeps_its_own_operators():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            function = torch.cos if function is torch.sin else function
            return super().__torch_function__(function, types, args, kwargs)

    fast = framejit.jit(lambda x: torch.sin(x) + 1, backend="eager")
    assert torch.equal(fast(X), X.sin() + 1)
    assert torch.equal(fast(X.as_subclass(Loud)), X.cos() + 1)


def test_a_whole_optimizer_step_is_one_graph():
    models = [nn.Linear(4, 2)]
    models.append(copy.deepcopy(models[0]))
    optimizers = [torch.optim.AdamW(model.parameters(), lr=0.1) for model in models]

    def update(optimizer):
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
        optimizer.step()
        optimizer.zero_grad()

    fast = framejit.jit(update, fullgraph=True)
    for step in range(6):
        for model, optimizer, function in zip(models, optimizers, (update, fast), strict=True):
            model(X).square().sum().backward()
            optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
            function(optimizer)
    assert_same(models[1].state_dict(), models[0].state_dict())
    assert models[1].weight.grad is None
    assert framejit.stats(fast).graphs == 2  # the first step makes the state, and the second finds a new rate


@pytest.mark.parametrize("backend", ["eager", "native"])
class TestSubgraphs:
    @staticmethod
    def check_gradients(function, reference, backend, *inputs):
        fast = framejit.jit(function, backend=backend, fullgraph=True)
        for x in inputs:
            pair = [x.clone().requires_grad_() for _ in range(2)]
            outputs = fast(pair[0]), reference(pair[1])
            for output in outputs:
                output.square().sum().backward()
            assert_same((outputs[0], pair[0].grad), (outputs[1], pair[1].grad))
        assert framejit.stats(fast).graphs == 1

    def test_cond(self, backend):
        def signed(x):
            shift = x.mean()
            return torch.cond(x.sum() > 0, lambda t: t.sin() + shift, lambda t: t * t, (x,))

        self.check_gradients(signed, lambda x: x.sin() + x.mean() if x.sum() > 0 else x * x, backend, X, -X)

    def test_while_loop(self, backend):
        def double(x):
            return torch.while_loop(lambda i, t: t.sum() < 20, lambda i, t: (i + 1, t * 2), (torch.tensor(0), x))

        fast = framejit.jit(double, backend=backend, fullgraph=True)
        assert_same([fast(X), fast(X * 4)], [(torch.tensor(4), X * 16), (torch.tensor(2), X * 16)])
        assert framejit.stats(fast).graphs == 1

    def test_checkpoint(self, backend):
        layer = nn.Linear(4, 4)

        def block(x):
            return checkpoint(lambda t, gain: layer(t).tanh() * gain, x, 2, use_reentrant=False) + x

        self.check_gradients(block, block, backend, X)

    def test_custom_function(self, backend):
        class Scaled(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, gain):
                ctx.save_for_backward(x)
                ctx.gain, ctx.mask = gain, x > 0
                return x.round() * gain

            @staticmethod
            def backward(ctx, gradient):
                return gradient * ctx.saved_tensors[0] * ctx.gain * ctx.mask, None

        def apply(x):
            return Scaled.apply(x * 3, 2.0) + Scaled.apply(x.detach(), 1.0)

        self.check_gradients(apply, apply, backend, X)

    def test_flex_attention(self, backend):
        bias, query = torch.randn(2, 16), torch.randn(1, 2, 16, 8)
        mask = create_block_mask(lambda b, h, row, column: row >= column, None, None, 16, 16, device="cpu")

        def attend(q):
            return flex_attention(q, q, q, lambda score, b, h, row, column: score + bias[h, column], mask)

        fast = framejit.jit(attend, backend=backend, fullgraph=True)
        additive = bias[:, None].expand(2, 16, 16).masked_fill(torch.ones(16, 16).triu(1).bool(), -torch.inf)
        assert_same(fast(query), F.scaled_dot_product_attention(query, query, query, additive))
        assert framejit.stats(fast).graphs == 1


def test_a_write_made_only_for_tracing_is_never_visible_at_a_break():
    capturing = pytest.importorskip("transformers.utils.output_capturing")
    variable, seen = capturing.CompileableContextVar("collector"), []

    @framejit.disable
    def peek():
        thread = threading.Thread(target=lambda: seen.append(variable.get()))
        thread.start()
        thread.join()

    def forward(x):
        token = variable.set("private")
        peek()
        own = variable.get()
        variable.reset(token)
        return x + 1, own

    assert framejit.jit(forward, backend="eager")(X)[1] == "private"
    assert seen == [None]


@torch.no_grad()
def test_a_library_that_has_a_stand_in_for_compilers_takes_eagers_path():
    moe = pytest.importorskip("transformers.integrations.moe")
    jitted, weights = framejit.jit(lambda x, offsets: moe._grouped_mm(x, weights, offsets) + 1), torch.randn(2, 8, 8)
    for count in (4, 6, 9):
        x, offsets = torch.randn(count, 8), torch.tensor([3, count], dtype=torch.int32)
        assert_same(jitted(x, offsets), moe._grouped_mm(x, weights, offsets) + 1)
    graphs = framejit.report(jitted).graphs
    assert len(graphs) == 2 and not any("grouped_mm_fallback" in graph.code for graph in graphs)


def test_a_backward_that_reads_outside_state_sees_it_when_it_runs():
    class Reverse(torch.autograd.Function):
        strength = 1.0

        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * -Reverse.strength

    x = X.clone().requires_grad_()
    total = framejit.jit(lambda x: Reverse.apply(x).sum(), backend="eager")(x)
    Reverse.strength = 3.0
    total.backward()
    assert x.grad.tolist() == [-3] * 4


def test_an_operator_is_not_taken_for_the_wrapper_of_the_same_name():
    traces_whole(lambda x: torch.stft(x, 4, window=x[:4], center=False, return_complex=True), torch.randn(16))


def test_a_dtype_that_eager_refuses_is_refused():
    run = Differential(lambda x: F.max_pool1d(x, 2))
    assert isinstance(run.check(X.long()[None], new_graphs=0), RuntimeError)


def test_the_captured_module_is_an_ordinary_one():
    modules = []

    def backend(module, inputs):
        modules.append(copy.deepcopy(module))
        return module

    assert framejit.jit(lambda x: x.sin() + 1, backend=backend)(X).equal(X.sin() + 1)
    assert ".sin()" in modules[0].code and ".sin()" in str(modules[0])
    assert pickle.loads(pickle.dumps(modules[0]))(X)[0].equal(X.sin() + 1)


def test_associative_scan():
    def recur(earlier, later):
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    def both_ways(*xs):
        return [associative_scan(recur, xs, 1, reverse, "generic") for reverse in (False, True)]

    traces_whole(both_ways, torch.rand(2, 7), torch.rand(2, 7))


def test_an_operator_that_nobody_has_looked_up_yet_is_traced():
    with torch.library._scoped_library("never_looked_up", "DEF") as operators:
        operators.define("twice(Tensor x) -> Tensor")
        operators.impl("twice", lambda x: x * 2, "CompositeImplicitAutograd")
        fast = framejit.jit(lambda x: torch.ops.never_looked_up.twice.default(x), fullgraph=True)
        assert [fast(torch.ones(2)).tolist() for _ in range(2)] == [[2, 2]] * 2
        assert framejit.stats(fast).graphs == 1


@scenario
def test_cpython_can_end_a_labelled_range_that_was_traced(wrap):
    def labelled(x, operand):
        with torch.profiler.record_function("range"):
            doubled = x * 2
            framejit.graph_break()
            return operand @ doubled if operand.is_sparse else doubled[operand]

    return [outcome(wrap(labelled), X, operand) for operand in (torch.eye(4).to_sparse(), torch.tensor([9]))]


@scenario
def test_reshaping_in_place_without_gradients_keeps_the_history(wrap):
    def function(x):
        y = x * 2
        with torch.no_grad():
            y.unsqueeze_(0)
        return y * 3

    x = X.clone().requires_grad_()
    return torch.autograd.grad(wrap(function)(x).sum(), x)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("mul", lambda x: x.mul(3)),
        ("__matmul__", lambda x: x @ x),
        ("__rsub__", lambda x: 1 - x),
        ("__neg__", lambda x: -x),
        ("__getitem__", lambda x: x[0]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_patched_method_of_tensors_counts_once_and_only_while_it_is_there(name, function):
    def compare():
        original, fast, agreements = getattr(torch.Tensor, name), framejit.jit(lambda x: function(x).abs()), []
        for _ in range(2):
            with mock.patch.object(torch.Tensor, name, lambda *args: original(*args).add(100)):
                agreements.append(torch.equal(fast(X), function(X).abs()))
            agreements.append(torch.equal(fast(X), function(X).abs()))
        return all(agreements) and framejit.stats(fast).graphs >= 2

    # Once `__getitem__` has been patched, CPython takes tensors for sequences for good.
    assert (in_forked_child(compare) if name == "__getitem__" else compare()) is True


@scenario
def test_a_custom_operator_sees_the_writes_before_it(wrap):
    @torch.library.custom_op("framejit_tests::scale_by_state", mutates_args=())
    def scale(x: torch.Tensor) -> torch.Tensor:
        return x * state.factor

    def function(x):
        state.factor = 5.0
        y = scale(x + 1)
        state.factor = 1.0
        return y

    state = SimpleNamespace(factor=1.0)
    scale.register_fake(torch.empty_like)
    return wrap(function)(X)


@scenario
def test_a_disabled_optimizer_step_keeps_torchs_wrappers(wrap):
    model, steps = nn.Linear(4, 1), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_post_hook(lambda *args: steps.append(None))
    step = framejit.disable(type(optimizer).step)
    wrap(lambda x: model(x).sum().backward() or step(optimizer))(X)
    return model.weight, steps


def test_old_constructors_of_lists_are_traced():
    traces_whole(lambda x, n: (x * torch.Tensor([n]), torch.LongTensor([[1, n]]), torch.FloatTensor([x.nbytes])), X, 3)


def test_sizes_and_old_tensor_types_keep_their_meaning_as_arguments():
    traces_whole(lambda x: (x.new(x[None].size()).zero_(), x.new((1, 4)), x.type(torch.LongTensor)), X)


@pytest.mark.parametrize("caches", [True, False])
def test_autocast_forgets_its_casts_when_eager_does(caches):
    def function(layer, x):
        with torch.autocast("cpu", cache_enabled=caches):
            first = layer(x)
            layer.weight.data.add_(1)
            second = layer(x)
        with torch.autocast("cpu"):
            return first, second, layer(x)

    Differential(function, fullgraph=True).check(nn.Linear(4, 2), X, new_graphs=1)


@scenario
def test_torchs_switches_are_set_when_eager_sets_them(wrap):
    def function(x):
        with torch.backends.cudnn.flags(enabled=False), torch.autograd.set_multithreading_enabled(False):
            return x + 1, torch.backends.cudnn.enabled

    return [(wrap(function)(X), torch.backends.cudnn.enabled, torch._C._is_multithreading_enabled()) for _ in range(2)]


@scenario
def test_packed_sequences_of_changing_lengths(wrap):
    gru = nn.GRU(3, 4)
    fast = wrap(lambda packed: pad_packed_sequence(gru(packed)[0])[0] * 2)
    return [fast(pack_sequence([torch.randn(n, 3), torch.randn(2, 3)])) for n in (3, 4, 5)]


@pytest.mark.parametrize("number", [-float("nan"), complex(1, float("inf")), complex(-0.0, -float("nan"))])
def test_generated_code_spells_every_number(number):
    def signs(x):
        filled = x.new_full((2,), number)
        return torch.view_as_real(filled).signbit(), filled

    framejit.reset()
    traces_whole(signs, torch.ones(2, dtype=torch.complex64), backend="eager")


def test_resizing_a_result_to_as_many_elements():
    def legacy(x):
        y = x * 2
        row = y[0]
        y.resize_(3, 2).add_(1)
        return y, row, (x + 1).resize_as_(y), (x - 1).resize_((2, 3))

    traces_whole(legacy, torch.randn(2, 3), backend="native")
    for sizes in [(2, 2), (-1, 2), (-2, -3)]:
        run = Differential(lambda x, sizes: (x * 2).resize_(sizes))
        run.check(torch.randn(2, 3), sizes)
        assert run.break_kinds == ["tensor-internals"]


@pytest.mark.filterwarnings("ignore:.*quantize.*deprecated")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "quantize",
    [
        lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
        lambda x: torch.quantize_per_tensor_dynamic(x, torch.quint8, False),
        lambda x: torch.quantize_per_channel(x, x[0].abs() + 1, x[0].long() * 0, 1, dtype=torch.qint8),
    ],
)
def test_a_new_quantised_tensor_is_not_taken_for_a_plain_one(quantize, dynamic):
    def function(x):
        quantised = quantize(x * 2)
        return quantised.dtype, quantised.is_quantized, quantised.dequantize() + 1

    run = Differential(function, dynamic=dynamic)
    run.check(torch.randn(3, 4))
    assert run.break_kinds[0] == "tensor-operator"
