"""Whole jobs, written the way people write them.

Every public function takes `jit`, a one-argument decorator for a function or an
nn.Module, and returns what a user could observe. The result must not depend on
whether `jit` is the identity or a compiler. torch is seeded first.
"""

import copy
import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset


def _mlp(inputs, hidden, outputs, activation=nn.Tanh):
    return nn.Sequential(nn.Linear(inputs, hidden), activation(), nn.Linear(hidden, outputs))


def _state(module):
    return {name: value.detach().clone() for name, value in module.state_dict().items()}


def _grads(module):
    return {name: None if p.grad is None else p.grad.clone() for name, p in module.named_parameters()}


def _classifier(dropout):
    # No bias before batch norm: its true gradient is zero, and Adam would magnify the rounding noise.
    return nn.Sequential(
        nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(dropout), nn.Linear(16, 3)
    )


def _generate(model, **inputs):
    out = model.generate(
        **inputs, max_new_tokens=6, do_sample=False, use_cache=True, return_dict_in_generate=True, output_logits=True
    )
    return {"tokens": out.sequences, "logits": list(out.logits), "cached": int(out.past_key_values.get_seq_length())}


def seeded_training_loop(jit):
    """Dropout, batch norm, AdamW, a schedule, clipping, accumulation, train/eval switches and a short last batch."""
    model = _classifier(dropout=0.25)
    x = torch.randn(53, 8)
    y = x[:, :3].argmax(1)
    loader = DataLoader(TensorDataset(x[:37], y[:37]), batch_size=8, shuffle=True)
    fast = jit(model)
    optimizer = torch.optim.AdamW(fast.parameters(), lr=1e-2, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=9)
    losses, norms, validation = [], [], []
    for _ in range(3):
        fast.train()
        for step, (xb, yb) in enumerate(loader, 1):
            loss = F.cross_entropy(fast(xb), yb)
            (loss / 2).backward()
            losses.append(loss.detach())
            if step % 2 == 0 or step == len(loader):
                norms.append(nn.utils.clip_grad_norm_(fast.parameters(), 0.5))
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
        fast.eval()
        with torch.no_grad():
            validation.append(fast(x[37:]))
    return {
        "losses": torch.stack(losses),
        "norms": torch.stack(norms),
        "validation": validation,
        "state": _state(model),
        "training": model.training,
        "next_random": torch.rand(3),
    }


def whole_train_step_inside(jit):
    """Forward, backward(), clipping and optimizer.step() all sit in the jitted function while the rate decays."""
    model = _mlp(8, 16, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.9)

    @jit
    def step(x, y):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    losses = []
    for _ in range(10):
        x = torch.randn(16, 8)
        losses.append(step(x, x.sum(1, keepdim=True)))
        schedule.step()
    return {
        "losses": torch.stack(losses),
        "state": _state(model),
        "grads": _grads(model),
        "optimizer": optimizer.state_dict()["state"],
    }


def checkpoint_moves_between_wrapped_and_plain(jit):
    """A state_dict saved from the wrapped model loads into a plain one, and a plain one loads back."""
    fast = jit(_classifier(dropout=0.0))
    optimizer = torch.optim.SGD(fast.parameters(), lr=0.1)
    x, y = torch.randn(16, 8), torch.randint(3, (16,))
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(fast(x), y).backward()
        optimizer.step()
    file = io.BytesIO()
    torch.save(fast.state_dict(), file)
    file.seek(0)
    saved = torch.load(file)
    plain = _classifier(dropout=0.0)
    plain.load_state_dict(saved)
    restored = plain.eval()(x).detach()
    fast.load_state_dict(_classifier(dropout=0.0).state_dict())
    return {
        "keys": list(saved),
        "names": [name for name, _ in fast.named_parameters()],
        "restored": restored,
        "reloaded": fast(x).detach(),
    }


def ema_through_data(jit):
    """An averaged copy is updated through p.data, in place and by rebinding, between calls of its jitted forward."""
    model = _mlp(8, 16, 2)
    average = copy.deepcopy(model).requires_grad_(False).eval()
    fast_average = jit(average)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    x, y = torch.randn(16, 8), torch.randn(16, 2)

    @jit
    def update_in_place(decay):
        for mean, p in zip(average.parameters(), model.parameters(), strict=True):
            mean.data.mul_(decay).add_(p.data, alpha=1 - decay)

    @jit
    def update_by_rebinding(decay):
        for mean, p in zip(average.parameters(), model.parameters(), strict=True):
            mean.data = decay * mean.data + (1 - decay) * p.data

    outputs = []
    for step in range(8):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()
        update = update_by_rebinding if step % 2 else update_in_place
        update((1 + step) / (10 + step))
        outputs.append(fast_average(x))
    return {"outputs": outputs, "average": _state(average)}


def bf16_autocast(jit):
    """One model runs with and without bf16 autocast: dtypes are eager's and values are within bf16 error."""
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 4))
    exact = copy.deepcopy(model)
    fast = jit(model)
    x, y = torch.randn(8, 16), torch.randint(4, (8,))
    expected = exact(x)
    F.cross_entropy(expected, y).backward()
    report = []
    for enabled in (True, False, True):
        model.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=enabled):
            logits = fast(x)
            loss = F.cross_entropy(logits, y)
        loss.backward()
        # One bf16 step is far above the runner's tolerance, so bf16 values are judged here.
        limit = 3e-2 if enabled else 1e-4
        pairs = [(logits.float(), expected)]
        pairs += [(p.grad, q.grad) for p, q in zip(model.parameters(), exact.parameters(), strict=True)]
        report.append(
            {
                "dtypes": [str(t.dtype) for t in (logits, loss, model[0].weight.grad)],
                "close": [torch.allclose(a, b, rtol=limit, atol=limit) for a, b in pairs],
            }
        )
    return report


class _Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = _mlp(8, 16, 8)
        self.second = nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh())

    def forward(self, x):
        x = x + checkpoint(self.first, x, use_reentrant=True)
        return x + checkpoint(self.second, x, use_reentrant=False)


def activation_checkpointing(jit):
    """Reentrant and non-reentrant checkpointed blocks give eager's gradients and batch-norm statistics."""
    model = _Checkpointed()
    fast = jit(model)
    steps = []
    for _ in range(2):
        x = torch.randn(6, 8, requires_grad=True)
        loss = fast(x).square().mean()
        loss.backward()
        steps.append((loss.detach(), x.grad))
    return {"steps": steps, "grads": _grads(model), "buffers": dict(model.named_buffers())}


def llama_generate_with_cache(jit):
    """Greedy decoding of a left-padded batch with a growing KV cache on a tiny Llama."""
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=64,
        initializer_range=0.2,
        pad_token_id=0,
        eos_token_id=None,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.forward = jit(model.forward)
    ids = torch.randint(3, 64, (2, 5))
    ids[1, :2] = 0
    return _generate(model, input_ids=ids, attention_mask=(ids != 0).long())


def t5_generate_with_cache(jit):
    """Greedy decoding with self-attention and cross-attention caches on a tiny T5."""
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(
        vocab_size=64,
        d_model=32,
        d_kv=8,
        d_ff=64,
        num_layers=1,
        num_heads=4,
        initializer_factor=2.0,
        decoder_start_token_id=0,
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    model.forward = jit(model.forward)
    ids = torch.randint(3, 64, (2, 7))
    ids[1, -3:] = 0
    return _generate(model, input_ids=ids, attention_mask=(ids != 0).long())


class _PooledAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 16, padding_idx=0)
        self.qkv = nn.Linear(16, 48)
        self.head = nn.Linear(16, 3)

    def forward(self, tokens):
        keep = tokens != 0
        q, k, v = self.qkv(self.embed(tokens)).chunk(3, dim=-1)
        scores = (q @ k.transpose(1, 2) / 4).masked_fill(~keep[:, None], float("-inf"))
        mixed = scores.softmax(-1) @ v
        return self.head((mixed * keep[..., None]).sum(1) / keep.sum(1, keepdim=True))


def variable_length_padded_batches(jit):
    """Batches padded to their own longest row, among them a batch of one and a length of one."""
    fast = jit(_PooledAttention().eval())
    outputs = []
    for lengths in ([5, 3, 2], [9, 4, 7], [2, 6, 6], [12, 1, 8], [4, 10], [7], [1, 1, 1]):
        tokens = pad_sequence([torch.randint(1, 30, (n,)) for n in lengths], batch_first=True)
        with torch.inference_mode():
            outputs.append(fast(tokens))
    return outputs


def hooks_added_after_first_call(jit):
    """Hooks registered on inner layers after the first call fire, can replace values, and stop when removed."""
    model = _mlp(8, 16, 4).eval()
    fast = jit(model)
    x = torch.randn(3, 8)
    captured, outputs = [], {}
    with torch.no_grad():
        outputs["before"] = fast(x)
        handles = [model[0].register_forward_hook(lambda module, args, out: captured.append(out.clone()))]
        outputs["observed"] = fast(x)
        handles.append(model[1].register_forward_hook(lambda module, args, out: out * 0.5))
        handles.append(model[2].register_forward_pre_hook(lambda module, args: (args[0] + 1,)))
        outputs["steered"] = fast(x)
        for handle in handles:
            handle.remove()
        outputs["after"] = fast(x)
    return {"outputs": outputs, "captured": captured}


def gradient_penalty(jit):
    """A WGAN-GP critic step differentiates through the gradient of the jitted model."""
    critic = _mlp(6, 16, 1)
    fast = jit(critic)
    optimizer = torch.optim.SGD(critic.parameters(), lr=0.02)
    penalties = []
    for _ in range(3):
        real, fake, mix = torch.randn(8, 6) + 1, torch.randn(8, 6), torch.rand(8, 1)
        between = (mix * real + (1 - mix) * fake).requires_grad_()
        (slope,) = torch.autograd.grad(fast(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        optimizer.zero_grad()
        (fast(fake).mean() - fast(real).mean() + 10 * penalty).backward()
        optimizer.step()
        penalties.append(penalty.detach())
    return {"penalties": penalties, "state": _state(critic)}


def per_sample_gradients(jit):
    """torch.func.vmap over torch.func.grad, with the jit first outside the transforms and then inside them."""
    model = _mlp(5, 8, 1)
    params = {name: p.detach() for name, p in model.named_parameters()}
    x, y = torch.randn(6, 5), torch.randn(6, 1)

    def loss(params, x, y):
        return (torch.func.functional_call(model, params, (x,)) - y).square().sum()

    def per_sample(fn):
        return torch.func.vmap(torch.func.grad(fn), in_dims=(None, 0, 0))

    return {"outside": jit(per_sample(loss))(params, x, y), "inside": per_sample(jit(loss))(params, x, y)}


def rl_loop_with_numpy_observations(jit):
    """REINFORCE where the jitted policy takes a float64 NumPy observation and returns a Python action."""
    policy = _mlp(4, 16, 2)
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
    rng = np.random.default_rng(0)

    @jit
    def act(observation, draw):
        scaled = np.clip(observation / 2.0, -1.0, 1.0)
        log_probs = policy(torch.from_numpy(scaled).float()).log_softmax(-1)
        action = int(log_probs[1].exp().item() > draw)
        return action, log_probs[action], scaled

    episodes = []
    for _ in range(3):
        observation = rng.normal(size=4)
        actions, terms = [], []
        for _ in range(10):
            action, log_prob, scaled = act(observation, rng.random())
            observation *= 0.9
            observation += (action - 0.5) + 0.1 * rng.normal(size=4)
            actions.append(action)
            terms.append(log_prob * float(np.abs(observation).mean()))
        optimizer.zero_grad()
        torch.stack(terms).sum().backward()
        optimizer.step()
        episodes.append((actions, type(scaled).__name__, str(scaled.dtype), torch.tensor(scaled)))
    return {"episodes": episodes, "state": _state(policy)}


def adaptive_ode_solver(jit):
    """A Heun solver halves or grows its step from an error estimate and stops when the state has decayed."""
    field = _mlp(3, 8, 3).double().requires_grad_(False)

    @jit
    def solve(y, tolerance):
        t, h, accepted, rejected = 0.0, 0.5, 0, 0
        while t < 10.0 and y.norm() > 0.5:
            k1 = 0.1 * field(y) - y
            k2 = 0.1 * field(y + h * k1) - (y + h * k1)
            error = (0.5 * h * (k2 - k1)).abs().max().item()
            if error > tolerance:
                h, rejected = h / 2, rejected + 1
                continue
            y, t, accepted = y + 0.5 * h * (k1 + k2), t + h, accepted + 1
            if error < tolerance / 4:
                h *= 2
        return y, t, accepted, rejected

    return [solve(scale * torch.randn(3, dtype=torch.float64), 1e-2) for scale in (1.0, 4.0, 0.01)]


class _Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 4)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        weight, choice = self.gate(x).softmax(-1).max(-1)
        out, load = torch.zeros_like(x), []
        for number, expert in enumerate(self.experts):
            mask = choice == number
            rows = mask.nonzero().squeeze(1)
            load.append(rows.numel())
            if rows.numel():
                out.index_add_(0, rows, expert(x[mask]) * weight[rows, None])
        return out, load


def mixture_of_experts_router(jit):
    """Top-1 routing by nonzero and boolean masks; an expert that gets no rows keeps a gradient of None."""
    model = _Experts()
    fast = jit(model)
    steps = []
    for x in (torch.randn(12, 8), torch.randn(12, 8), torch.randn(1, 8).repeat(12, 1)):
        model.zero_grad()
        out, load = fast(x)
        out.square().mean().backward()
        steps.append({"out": out.detach(), "load": load, "grads": _grads(model)})
    return steps


class _Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.lstm = nn.LSTM(8, 12, num_layers=2, batch_first=True)
        self.head = nn.Linear(12, 5)

    def forward(self, tokens, lengths, state):
        packed = pack_padded_sequence(self.embed(tokens), lengths, batch_first=True, enforce_sorted=False)
        packed, state = self.lstm(packed, state)
        return self.head(pad_packed_sequence(packed, batch_first=True)[0]), state


def lstm_truncated_backprop(jit):
    """nn.LSTM trains on packed sequences and carries its detached state from one chunk to the next."""
    model = _Tagger()
    fast = jit(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    state, losses = None, []
    for lengths in ([6, 4, 5], [3, 6, 2], [6, 6, 1]):
        tokens = torch.randint(20, (3, 6))
        logits, state = fast(tokens, torch.tensor(lengths), state)
        loss = F.cross_entropy(logits.flatten(0, 1), tokens.flatten() % 5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        state = tuple(part.detach() for part in state)
        losses.append(loss.detach())
    return {"losses": losses, "hidden": state, "state": _state(model)}
