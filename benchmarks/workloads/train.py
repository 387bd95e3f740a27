"""Training steps. Each contender has its own copy of the model."""

import copy
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from benchmarks.case import Case, Setting, Step, Training, Wrap, weight_bytes


def gpt2(setting: Setting) -> Case:
    """Forward and backward."""
    from transformers import GPT2Config, GPT2LMHeadModel

    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    no_special_tokens = {"bos_token_id": None, "eos_token_id": None}
    config = GPT2Config(n_layer=4, n_embd=256, n_head=4, vocab_size=5000, **no_dropout, **no_special_tokens)
    original = GPT2LMHeadModel(config).to(setting.device)
    original.loss_type = "ForCausalLM"  # else transformers logs that it falls back on this one
    tokens = torch.randint(5000, (8, 128), device=setting.device)

    def bind(wrap: Wrap) -> Step:
        model = copy.deepcopy(original)
        wrapped = wrap(model)

        def step(_: int) -> object:
            loss = wrapped(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            gradients = [weight.grad for weight in model.parameters()]
            model.zero_grad()
            return loss, gradients

        return step

    return Case(bind, traffic=2 * weight_bytes(original), needs_grad=True)


def resnet18_adamw(setting: Setting) -> Case:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=10)
    model = ResNetForImageClassification(config)
    return _whole_step(model, lambda output: output.logits, torch.randn(16, 3, 64, 64), setting)


def mlp_adamw(setting: Setting) -> Case:
    model = nn.Sequential(nn.Linear(784, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 10))
    return _whole_step(model, lambda output: output, torch.randn(128, 784), setting)


def _whole_step(original: nn.Module, logits_of: Callable, inputs: torch.Tensor, setting: Setting) -> Case:
    """Forward, backward and the optimiser, all inside the compiled function."""
    inputs, labels = inputs.to(setting.device), torch.randint(10, inputs.shape[:1], device=setting.device)

    def bind(wrap: Wrap) -> Step:
        model = copy.deepcopy(original).to(setting.device)
        # A small rate keeps the loss, and so the gradients, away from zero and from denormal numbers.
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

        def step(inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            loss = functional.cross_entropy(logits_of(model(inputs)), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        wrapped = wrap(step)
        return Training(lambda _: wrapped(inputs, labels), list(model.parameters()))

    # Weights and both moments are read and written.
    return Case(bind, traffic=6 * weight_bytes(original), needs_grad=True, checked_steps=3)
