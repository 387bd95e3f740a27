import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import framejit
from tests.helpers.templates import assert_matches, check, check_gradients


def heads(batch, count, length, width, dtype=torch.float32):
    return torch.randn(batch, length, count, width).to(dtype).transpose(1, 2)


def operands(queries, keys, width=20, group=1, dtype=torch.float32):
    return heads(2, 3 * group, queries, width, dtype), *(heads(2, 3, keys, width, dtype) for _ in "kv")


@pytest.mark.parametrize("causal", [False, True])
def test_symbolic_lengths(causal, isa):
    calls = [operands(*lengths) for lengths in [(7, 9), (50, 401), (220, 64), (4, 200), (25, 5)]]
    stats = check(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=causal), *calls, dynamic=True)
    assert stats.graphs < len(calls)


@pytest.mark.parametrize(
    ("queries", "keys", "width", "group", "causal"),
    [
        (1, 300, 64, 3, False),
        (9, 1, 8, 1, False),
        (53, 53, 3, 2, True),
        (210, 210, 40, 1, True),
        (5, 200, 16, 1, False),
    ],
)
def test_values_and_gradients(queries, keys, width, group, causal):
    def attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True, scale=0.3)

    check_gradients(attention, operands(queries, keys, width, group))


@pytest.mark.parametrize("sizes", [(30, 200), (2, 1, 1, 200), (2, 3, 30, 200), (1, 1, 30, 1)])
@pytest.mark.parametrize("additive", [False, True])
def test_masks_with_rows_that_see_nothing(sizes, additive):
    mask = torch.rand(sizes) < 0.7
    mask[..., :195] &= torch.rand(*sizes[:-1], 1) < 0.5
    mask.view(-1, sizes[-1])[0] = False
    if additive:
        mask = torch.randn(sizes).masked_fill(~mask, -math.inf)
    check_gradients(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask), operands(30, 200))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_dtypes(dtype):
    check(lambda q, k, v: F.scaled_dot_product_attention(q, k, v), operands(11, 37, dtype=dtype))


@pytest.mark.parametrize("keys", [3, 9, 40])
def test_nan_stays_in_its_query(keys):
    """Eager is no guide for that row: it gives zeros if the keys do not fill one of the processor's vectors."""
    q, k, v = operands(9, keys)
    expected = F.scaled_dot_product_attention(q, k, v)
    q[0, 0, 3, 0] = expected[0, 0, 3] = math.nan
    attention = framejit.jit(lambda q, k, v: F.scaled_dot_product_attention(q, k, v), fullgraph=True)
    assert_matches(attention(q, k, v), expected)
    assert framejit.stats(attention).fallbacks == 0


@pytest.mark.parametrize("queries", [3, 30])
@pytest.mark.parametrize(("dtype", "large"), [(torch.float32, 3e38), (torch.float64, 1e308)])
def test_an_average_of_large_values_is_finite(queries, dtype, large):
    q, k, v = operands(queries, 411, dtype=dtype)
    v[1, 2, :, 5] = large * (0.5 + torch.rand(411, dtype=dtype) / 2)

    def attention(q, k, v):
        return (q @ k.mT / 20).softmax(-1) @ v

    framejit.reset()
    jitted = framejit.jit(attention, fullgraph=True)
    torch.testing.assert_close(jitted(q, k, v), attention(q, k, v))
    assert any("attention" in kernel.name for kernel in framejit.report(jitted).graphs[0].kernels)


def test_repeated_key_heads_are_not_copied():
    def attention(q, k, v):
        k, v = (x[:, :, None].expand(2, 3, 2, -1, -1).reshape(2, 6, 40, 20) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v)

    assert check(attention, operands(1, 40, group=2)).kernels == 1


def written_out(q, k, v, hidden, bias):
    scores = (q @ k.mT / 4 + bias).masked_fill(hidden, -math.inf)
    result = scores.softmax(-1) @ v
    return result.transpose(1, 2).flatten(2) if q.dim() == 4 else result


@pytest.mark.parametrize("pick", [slice(None), 0], ids=["heads", "no heads"])
def test_written_out_attention_is_one_kernel(pick):
    hidden = torch.ones(30, 250, dtype=torch.bool).triu()  # the first query sees nothing, and gets NaN
    q, k, v = (x[pick] for x in operands(30, 250))
    assert check(written_out, (q, k, v[..., :7], hidden, torch.randn(3, 30, 250))).kernels == 1


def test_written_out_weights_that_escape_are_kept():
    def attention(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    assert check(attention, operands(9, 12)).kernels > 1


def test_hidden_values_that_are_not_finite_spread_as_in_eager():
    q, k, v = operands(60, 250)
    v[0, 1, 240, 3] = math.inf
    hidden = torch.ones(60, 250, dtype=torch.bool).triu(1)
    check(written_out, (q, k, v, hidden, torch.zeros(())))


def test_flex_attention_inlines_its_functions():
    slopes, documents = torch.rand(6), torch.arange(300) // 70

    def softcapped_alibi(score, batch, head, query, key):
        return torch.tanh(score / 5) * score + slopes[head] * (key - query)

    def same_document(batch, head, query, key):
        return (query >= key) & (documents[query] == documents[key])

    mask = create_block_mask(same_document, None, None, 300, 300, device="cpu")

    def attention(q, k, v):
        return flex_attention(q, k, v, softcapped_alibi, mask, enable_gqa=True)

    arguments = operands(300, 300, width=16, group=2)
    check(attention, arguments)
    operators = {
        name for graph in framejit.explain(attention, *arguments).graphs for k in graph.kernels for name in k.operators
    }
    assert not any("softmax" in name for name in operators)


@pytest.mark.parametrize("spoiled", [None, 0, 1])
def test_keys_behind_an_additive_mask_are_skipped_unless_they_would_give_nan(spoiled):
    arguments, visible = operands(230, 230), torch.ones(230, 230, dtype=torch.bool).tril()
    if spoiled is None:
        check_gradients(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, visible), arguments)
    else:
        arguments[1 + spoiled][1, 2, 229, 5] = math.nan
        check(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, visible), arguments)
