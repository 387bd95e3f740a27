"""Products whose weights stay narrow. Where the host lacks a dot-product instruction, arithmetic stands in for it."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import framejit
from framejit.compiler.cpu import halves
from framejit.compiler.cpu.matmul import int4, microkernels
from framejit.compiler.cpu.matmul.microkernels import BFLOAT16_PAIRS, INSTRUCTIONS, INT8_FOURS, INT16_PAIRS
from framejit.compiler.cpu.target import INSTRUCTION_SETS, Target, current_target
from tests.helpers.bare_kernel import compile_assembly
from tests.helpers.templates import assert_matches, check_gradients

EMULATED = {
    "none": {INT16_PAIRS: INT16_PAIRS},
    "signed": {BFLOAT16_PAIRS: BFLOAT16_PAIRS, INT8_FOURS: INT8_FOURS},
    "unsigned": {BFLOAT16_PAIRS: BFLOAT16_PAIRS, INT8_FOURS: replace(INT8_FOURS, weight_offset=128)},
}
ROWS = (1, 2, 3, 7, 9, 16)  # AMX takes over from 17


@pytest.fixture
def instructions(request, monkeypatch, tmp_path):
    """The host's own, or those of an entry of EMULATED."""
    if request.param != "host":
        monkeypatch.setenv("FRAMEJIT_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(microkernels, "available", lambda wanted, _: EMULATED[request.param].get(wanted))


def with_instructions(*names):
    return pytest.mark.parametrize("instructions", names, indirect=True)


def compiled(function, *calls, dynamic=None, exact=False):
    """The names of its kernels."""
    framejit.reset()
    jitted = framejit.jit(function, fullgraph=True, dynamic=dynamic)
    for arguments in calls:
        (torch.testing.assert_close if exact else assert_matches)(jitted(*arguments), function(*arguments))
    assert framejit.stats(jitted).fallbacks == 0
    return [kernel.name for kernel in framejit.report(jitted).kernels]


def int8(*sizes):
    return torch.randint(-128, 128, sizes, dtype=torch.int8)


@with_instructions("host", "signed")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cast_of_the_weights_is_never_stored(instructions, dtype):
    def layer(x, weight, scale):
        return F.linear(x, weight.to(x.dtype)) * scale

    weight, scale = int8(203, 288), torch.rand(203).to(dtype)
    names = compiled(layer, *((torch.randn(rows, 288).to(dtype), weight, scale) for rows in ROWS))
    assert all(name.startswith(("function", "mm")) for name in names)


@with_instructions("host")
@pytest.mark.parametrize("group", [16, 64])
def test_weights_with_a_scale_and_a_zero_for_each_group(instructions, isa, group):
    def layer(x, weight, scale, zero):
        groups = weight.view(len(weight), -1, group).to(x.dtype)
        return F.linear(x, ((groups - zero) * scale).flatten(1))

    quantised = int8(70, 256), torch.rand(70, 256 // group, 1), torch.randn(70, 256 // group, 1)
    names = compiled(layer, *((torch.randn(rows, 256), *quantised) for rows in (1, 7)))
    assert set(names) == {"function", "mm"}


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_float8_code_is_cast_as_eager_casts_it(isa, dtype):
    def casts(codes):
        return [codes.to(wide) for wide in (torch.float32, torch.bfloat16, torch.float16, torch.float64)]

    codes, jitted = torch.arange(259).byte().view(dtype), framejit.jit(casts, fullgraph=True)
    for actual, expected in zip(jitted(codes), casts(codes), strict=True):
        torch.testing.assert_close((actual, 1 / actual), (expected, 1 / expected), rtol=0, atol=0, equal_nan=True)
    assert framejit.stats(jitted).fallbacks == 0


@with_instructions("host", "signed")
def test_float8_weights_are_never_stored_wide(instructions):
    weight, scale = torch.randn(70, 96).to(torch.float8_e4m3fn), torch.rand(70, 1).bfloat16()
    calls = [(torch.randn(rows, 96).bfloat16(), weight, scale) for rows in (1, 7)]
    assert set(compiled(lambda x, w, s: x @ (w.to(x.dtype) * s).T, *calls)) == {"function", "mm_copy"}


@with_instructions("host")
def test_weights_deeper_than_one_step(instructions):
    weight = int8(17, 8256)
    compiled(lambda x, w: x @ w.float().T, *((torch.randn(rows, 8256), weight) for rows in (1, 140)))


@with_instructions("host", "signed")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cast_of_row_major_weights_is_never_stored(instructions, templates_only, dtype):
    weight, scale = int8(70, 243), torch.rand(70, 1).to(dtype)
    calls = [(torch.randn(rows, 70).to(dtype), weight, scale) for rows in (1, 7, 90)]
    names = compiled(lambda x, w, s: x @ (w.to(x.dtype) * s), *calls)
    assert all(name.startswith(("function", "mm")) for name in names)


@with_instructions("host", "signed")
def test_autocast_rounds_the_weights_as_they_are_read(instructions):
    def layer(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(x, weight)

    weight = torch.full((32, 64), 1 + 2**-9)  # it rounds to 1
    weight[:, ::2] = -1
    assert len(compiled(layer, (torch.ones(3, 64).bfloat16(), weight), exact=True)) == 2  # the decoder and the product


@with_instructions("host", "none", "signed", "unsigned")
def test_int8_products_are_exact(instructions):
    if not any(microkernels.available(kernel, current_target()) for kernel in (INT8_FOURS, INT16_PAIRS)):
        pytest.skip("this processor leaves them to ATen")
    weight, extreme = int8(43, 160), torch.full((43, 160), -128, dtype=torch.int8)
    calls = [(int8(rows, 160), weight) for rows in (*ROWS, 70)] + [(extreme[:9], extreme), (~extreme[:9], extreme)]
    jitted = framejit.jit(lambda x, w: torch._int_mm(x, w.T), fullgraph=True)
    for x, w in calls:
        assert torch.equal(jitted(x, w), (x.long() @ w.long().T).int())
    assert framejit.stats(jitted).fallbacks == 0


@with_instructions("none", "unsigned")
def test_int8_products_of_other_layouts(instructions):
    compiled(torch._int_mm, (int8(20, 36), int8(36, 24)), (int8(36, 20).T, int8(24, 37)[:, 1:].T), exact=True)


@with_instructions("host", "signed")
def test_bfloat16_pairs_forward_and_backward(instructions, templates_only):
    check_gradients(F.linear, [torch.randn(sizes).bfloat16() for sizes in [(34, 70), (50, 70), (50,)]])


@with_instructions("signed")
def test_a_row_major_operand_is_paired_as_it_is_packed(instructions, templates_only, isa):
    sizes = [(3, 20, 18, 21), (1, 5, 600, 67), (1, 7, 600, 3)]
    calls = [(torch.randn(b, m, k).bfloat16(), torch.randn(b, k, n).bfloat16()) for b, m, k, n in sizes]
    assert all(compiled(torch.bmm, call) == ["function", "bmm_copy"] for call in calls)


@with_instructions("host", "signed")
@pytest.mark.parametrize(
    ("images", "weight", "options"),
    [
        ((4, 20, 9, 11), (24, 20, 3, 3), {"stride": 2, "padding": 1}),
        ((2, 36, 40), (20, 18, 5), {"groups": 2, "dilation": 2}),
        ((3, 32, 8, 8), (16, 32, 3, 3), {"padding": 1}),
    ],
)
def test_bfloat16_convolutions_forward_and_backward(instructions, templates_only, images, weight, options):
    convolve = F.conv2d if len(images) == 4 else F.conv1d
    check_gradients(lambda x, w: convolve(x, w, **options), [torch.randn(s).bfloat16() for s in (images, weight)])


@with_instructions("host", "signed")
@pytest.mark.parametrize(("queries", "keys", "width", "causal"), [(53, 205, 22, False), (201, 201, 64, True)])
def test_bfloat16_attention_forward_and_backward(instructions, templates_only, queries, keys, width, causal):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

    def errors(function):
        leaves = [x.detach().requires_grad_() for x in operands]
        output = function(*leaves)
        results = zip((output, *torch.autograd.grad(output, leaves, upstream)), exact, strict=True)
        return torch.stack([(actual - expected).norm() for actual, expected in results])

    sizes = [(queries, 4), (keys, 2), (keys, 2), (queries, 4)]
    *operands, upstream = (torch.randn(1, *size, width).bfloat16().transpose(1, 2) for size in sizes)
    output = attend(*(wide := [x.double().requires_grad_() for x in operands]))
    exact, jitted = (output, *torch.autograd.grad(output, wide, upstream)), framejit.jit(attend, fullgraph=True)
    assert (errors(jitted) <= 1.1 * errors(attend)).all()
    assert framejit.stats(jitted).fallbacks == 0
    if not causal:
        compiled(attend, (operands[0][:, :, :1], *operands[1:]))


def test_the_choice_of_aten_follows_each_calls_rows(monkeypatch, tmp_path):
    monkeypatch.setenv("FRAMEJIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(halves, "_has_faster_library", lambda *_: True)
    for order in [(5, 40, 9, 60), (40, 5, 60, 9)]:
        framejit.reset()
        jitted, weight = framejit.jit(lambda x, w: F.linear(x, w), dynamic=True), torch.randn(32, 32).bfloat16()
        for rows in order:
            x = torch.randn(rows, 32).bfloat16()
            assert_matches(jitted(x, weight), F.linear(x, weight))
        stats = framejit.stats(jitted)
        assert (stats.graphs, stats.fallbacks) == (2, 1)


@with_instructions("host")
def test_projections_of_one_input(instructions):
    def project(x, *weights):
        return [F.linear(x, weight.float()) for weight in weights]

    compiled(project, *((torch.randn(rows, 64), int8(96, 64), int8(32, 64), int8(16, 64)) for rows in (1, 40)))


def test_atens_int8_weight_operator():
    arguments = torch.randn(5, 64).bfloat16(), int8(32, 64), torch.rand(32).bfloat16()
    assert len(compiled(torch._weight_int8pack_mm, arguments)) == 2  # the decoder and the product


@pytest.mark.parametrize(("dtype", "group"), [(torch.float32, 32), (torch.bfloat16, 128)])
def test_atens_packed_int4_weights(isa, dtype, group):
    if int4.block_columns() is None:
        pytest.skip("ATen packs them in another way on this processor")
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (320, 1280), dtype=torch.int32), 1)
    scales = torch.randn(1280 // group, 320, 2).to(dtype)
    calls = [(torch.randn(rows, 1280).to(dtype), packed, group, scales) for rows in (1, 6, 7, 70)]
    calls.append((calls[2][0].index_fill(1, torch.tensor(5), torch.inf), packed, group, scales))
    compiled(torch._weight_int4pack_mm_for_cpu, *calls)


@pytest.mark.parametrize(
    ("kernel", "instruction"), [(kernel, each) for kernel, listed in INSTRUCTIONS.items() for each in listed], ids=str
)
def test_each_instruction_assembles(kernel, instruction):
    chosen = INSTRUCTION_SETS[instruction.isa]
    machine = chosen.machine._replace(features=f"{chosen.machine.features},+{instruction.feature}".lstrip(","))
    target = Target(instruction.isa, chosen.vector_bytes, chosen.registers, 1 << 20, machine)
    source = microkernels.probe_source(replace(kernel, instruction=instruction), target)
    assembly = compile_assembly(source, machine)
    assert any(name in assembly for name in ("vdpbf16ps", "bfdot", "vpdpbusd", "sdot", "vpmaddwd"))


def test_an_instruction_that_differs_from_aten_is_noticed():
    class Wrong(microkernels.Microkernel):
        def multiply_add(self, f, weights, inputs, total):
            return super().multiply_add(f, weights, weights, total)

    assert microkernels.agrees_with_aten(INT8_FOURS, current_target())
    assert not microkernels.agrees_with_aten(Wrong(torch.int8, torch.int32), current_target())
