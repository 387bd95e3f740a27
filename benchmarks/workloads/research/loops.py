"""Jobs whose time is in a long Python loop or a recurrent module."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads.research.job import Job, train


def gae(jit):
    def advantages(rew, val, done):
        adv, last = torch.zeros_like(rew), 0
        for t in reversed(range(len(rew))):
            alive = 1.0 - done[t]
            adv[t] = last = rew[t] + 0.99 * val[t + 1] * alive - val[t] + 0.99 * 0.95 * alive * last
        return adv

    data = torch.randn(1024, 16), torch.randn(1025, 16), (torch.rand(1024, 16) < 0.01).float()
    return Job(jit(advantages), [data])


def _cell(jit, steps):
    model = nn.ModuleDict({"i": nn.Linear(16, 192), "h": nn.Linear(64, 192)})

    def loss(xs):
        h, outs = xs.new_zeros(16, 64), []
        for t in range(len(xs)):
            (ir, iz, i_n), (hr, hz, hn) = model.i(xs[t]).chunk(3, 1), model.h(h).chunk(3, 1)
            z = torch.sigmoid(iz + hz)
            h = (1 - z) * torch.tanh(i_n + torch.sigmoid(ir + hr) * hn) + z * h
            outs.append(h)
        return torch.stack(outs).square().mean()

    return train(jit, model, loss, [(torch.randn(steps, 16, 16),)])


def cell_100(jit):
    return _cell(jit, 100)


def cell_500(jit):
    return _cell(jit, 500)


def kalman(jit):
    A, H, Q, R = torch.eye(4) + 0.01 * torch.randn(4, 4), torch.randn(2, 4), 0.1 * torch.eye(4), torch.eye(2)

    def run(ys):
        x, P, out = torch.zeros(4), torch.eye(4), []
        for y in ys:
            x, P = A @ x, A @ P @ A.T + Q
            K = torch.linalg.solve(H @ P @ H.T + R, H @ P).T
            x, P = x + K @ (y - H @ x), P - K @ H @ P
            out.append(x)
        return torch.stack(out)

    ys = torch.randn(500, 2)
    return Job(jit(run), [(ys,)])


def conjugate_gradient(jit):
    M = torch.randn(400, 400, dtype=torch.float64)
    A, b = M @ M.T / 400 + 0.05 * torch.eye(400), M[0]

    def cg(A, b):
        x, r, p, rs = torch.zeros_like(b), b, b, b @ b
        while rs.sqrt() > 1e-8:
            Ap = A @ p
            a = rs / (p @ Ap)
            x, r = x + a * p, r - a * Ap
            new = r @ r
            p, rs = r + new / rs * p, new
        return x

    return Job(jit(cg), [(A, b)])


def _tagger(jit, kind, packed=False):
    model = nn.ModuleDict(
        {
            "emb": nn.Embedding(2000, 64),
            "rnn": kind(64, 128, 2, batch_first=True, bidirectional=True),
            "out": nn.Linear(256, 17),
        }
    )

    def loss(x, y, lengths):
        h = model.emb(x)
        if packed:
            h = nn.utils.rnn.pack_padded_sequence(h, lengths, batch_first=True, enforce_sorted=False)
        h = model.rnn(h)[0]
        if packed:
            h = nn.utils.rnn.pad_packed_sequence(h, batch_first=True)[0]
        return F.cross_entropy(model.out(h).transpose(1, 2), y)

    data = [
        (
            torch.randint(2000, (16, n)),
            torch.randint(17, (16, n)),
            torch.randint(5, n, (16,)).index_fill(0, torch.tensor(0), n),
        )
        for n in (40, 33, 47, 28)
    ]
    return train(jit, model, loss, data)


def lstm_tagger(jit):
    return _tagger(jit, nn.LSTM)


def lstm_packed(jit):
    return _tagger(jit, nn.LSTM, packed=True)


def gru_tagger(jit):
    return _tagger(jit, nn.GRU)


def gru_packed(jit):
    return _tagger(jit, nn.GRU, packed=True)
