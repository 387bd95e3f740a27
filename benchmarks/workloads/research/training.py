"""Whole training steps. Some need peft, transformers and einops."""

import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads.research.job import Job, mlp, train


def _lora(jit, bf16):
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=4096,
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=3,
        num_attention_heads=6,
        num_key_value_heads=2,
        use_cache=False,
    )
    lora = LoraConfig(r=8, lora_dropout=0.05, target_modules=["q_proj", "v_proj"])
    model = get_peft_model(LlamaForCausalLM(config), lora).train()
    params = [p for p in model.parameters() if p.requires_grad]
    opt = torch.optim.AdamW(params, 1e-4)
    sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 1000)
    batches = [torch.randint(4096, (4, 128)) for _ in range(2)]

    def step(batches):
        total = 0
        for ids in batches:
            with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
                loss = model(input_ids=ids, labels=ids).loss / len(batches)
            loss.backward()
            total = total + loss.detach()
        nn.utils.clip_grad_norm_(params, 1.0)
        opt.step()
        sched.step()
        opt.zero_grad()
        return total

    return Job(jit(step), [(batches,)], params, 4, rounding=16 if bf16 else 1)


def lora_bf16(jit):
    return _lora(jit, True)


def lora_fp32(jit):
    return _lora(jit, False)


def mlp_bf16(jit):
    model = mlp(1024, 1024, 1024, 1024, act=nn.GELU)

    def loss(x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).float().square().mean()

    return train(jit, model, loss, [(torch.randn(512, 1024),)], rounding=16)


def ppo(jit):
    model = nn.ModuleDict({"pi": mlp(17, 64, 64, 6), "v": mlp(17, 64, 64, 1)})
    model.log_std = nn.Parameter(torch.zeros(6))

    def loss(obs, act, old, adv, ret):
        dist = D.Independent(D.Normal(model.pi(obs), model.log_std.exp()), 1)
        ratio = (dist.log_prob(act) - old).exp()
        adv = (adv - adv.mean()) / (adv.std() + 1e-8)
        pg = torch.max(-adv * ratio, -adv * ratio.clamp(0.8, 1.2)).mean()
        return pg + 0.5 * F.mse_loss(model.v(obs).squeeze(-1), ret) - 0.01 * dist.entropy().mean()

    n = 256
    return train(
        jit, model, loss, [(torch.randn(n, 17), torch.randn(n, 6), torch.randn(n) - 8, torch.randn(n), torch.randn(n))]
    )


def _graphs():
    return [
        (torch.randn(n, 64), torch.randint(n, (2, 8 * n + k)), torch.randint(7, (n,)))
        for k, n in enumerate((2000, 1500, 2400, 1800))
    ]


def gnn(jit):
    model = nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 7)])

    def loss(x, edges, y):
        src, dst = edges
        deg = x.new_zeros(len(x)).scatter_add_(0, dst, x.new_ones(len(dst))).clamp(min=1).rsqrt()
        for lin in model[:2]:
            h = lin(x)
            x = F.relu(h + torch.zeros_like(h).index_add_(0, dst, h[src] * (deg[src] * deg[dst])[:, None]))
        return F.cross_entropy(model[2](x), y)

    data = _graphs()
    return train(jit, model, loss, data)


def gcn_sparse_mm(jit):
    model = nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 7)])
    x, e, y = _graphs()[0]
    adj = torch.sparse_coo_tensor(e, torch.rand(e.shape[1]) / 8, (2000, 2000), check_invariants=False).coalesce()

    def loss(x, y):
        return F.cross_entropy(torch.sparse.mm(adj, model[1](F.gelu(torch.sparse.mm(adj, model[0](x))))), y)

    return train(jit, model, loss, [(x, y)])


def moe(jit):
    model = nn.ModuleDict(
        {"gate": nn.Linear(128, 8), "experts": nn.ModuleList(mlp(128, 256, 128, act=nn.SiLU) for _ in range(8))}
    )

    def loss(x):
        w, chosen = model.gate(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for e, expert in enumerate(model.experts):
            token, slot = torch.where(chosen == e)
            if token.numel() == 0:
                continue
            out.index_add_(0, token, expert(x[token]) * w[token, slot, None])
        return (out - x).square().mean()

    data = torch.randn(8, 512, 128)
    return train(jit, model, loss, [(batch,) for batch in data])


def recommender(jit):
    model = nn.ModuleDict(
        {
            "bags": nn.ModuleList(nn.EmbeddingBag(20000, 32, mode="sum") for _ in range(4)),
            "top": mlp(144, 128, 1, act=nn.ReLU),
        }
    )

    def loss(ids, offsets, y):
        e = torch.stack([bag(i, offsets) for bag, i in zip(model.bags, ids, strict=True)], 1)
        return F.binary_cross_entropy_with_logits(
            model.top(torch.cat([e.flatten(1), (e @ e.mT).flatten(1) / 100], 1))[:, 0], y
        )

    data = [
        (torch.randint(20000, (4, n)), torch.linspace(0, n - 1, 512).long(), torch.rand(512))
        for n in (3000, 2800, 3300, 3100)
    ]
    return train(jit, model, loss, data, torch.optim.Adagrad(model.parameters(), 0.01))


def einops_attention(jit):
    from einops import einsum, rearrange, reduce

    model = nn.ModuleDict({"patch": nn.Linear(48, 128), "qkv": nn.Linear(128, 384), "out": nn.Linear(128, 10)})

    def loss(img, y):
        x = model.patch(rearrange(img, "b c (h p) (w q) -> b (h w) (p q c)", p=4, q=4))
        q, k, v = rearrange(model.qkv(x), "b n (t h d) -> t b h n d", t=3, h=4)
        a = (einsum(q, k, "b h i d, b h j d -> b h i j") / 32**0.5).softmax(-1)
        x = x + rearrange(einsum(a, v, "b h i j, b h j d -> b h i d"), "b h n d -> b n (h d)")
        return F.cross_entropy(model.out(reduce(x, "b n d -> b d", "mean")), y)

    return train(jit, model, loss, [(torch.randn(32, 3, 32, 32), torch.randint(10, (32,)))])


def muon_ema(jit):
    model = nn.Sequential(*[m for _ in range(3) for m in (nn.Linear(512, 512, bias=False), nn.GELU())])
    ema = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.99))
    opt = torch.optim.Muon(model.parameters(), 1e-3)
    sched = torch.optim.lr_scheduler.LambdaLR(opt, lambda s: min(1, (s + 1) / 100))
    x = torch.randn(128, 512)

    def step(x):
        loss = F.mse_loss(model(x), x)
        loss.backward()
        opt.step()
        opt.zero_grad()
        sched.step()
        ema.update_parameters(model)
        return loss.detach()

    return Job(jit(step), [(x,)], list(ema.parameters()), 5, rounding=16)
