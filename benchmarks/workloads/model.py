"""One forward pass of a pretrained model."""

import torch

from benchmarks import pretrained
from benchmarks.case import Case, Setting, Step, Wrap, weight_bytes


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, options: dict[str, bool]) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x, **self.options)[0]


def _forward(name: str, x: torch.Tensor, setting: Setting, **options: bool) -> Case:
    model = pretrained.load(name, setting)

    def bind(wrap: Wrap) -> Step:
        wrapped = wrap(model)
        return lambda _: wrapped(x, **options)[0]

    return Case(bind, traffic=weight_bytes(model), fullgraph=True, export=(_FirstOutput(model, options).eval(), (x,)))


def minilm(setting: Setting) -> Case:
    return _forward("minilm", pretrained.tokens(1, 32, setting), setting)


def bert(setting: Setting) -> Case:
    return _forward("bert", pretrained.tokens(1, 128, setting), setting)


def distilgpt2(setting: Setting) -> Case:
    return _forward("distilgpt2", pretrained.tokens(1, 128, setting), setting, use_cache=False)


def resnet50(setting: Setting) -> Case:
    return _forward("resnet50", torch.randn(1, 3, 224, 224, device=setting.device), setting)


def smollm2(setting: Setting) -> Case:
    return _forward("smollm2", pretrained.tokens(1, 8, setting), setting, use_cache=False)
