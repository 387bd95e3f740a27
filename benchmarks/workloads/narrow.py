"""Pretrained models in bfloat16, or quantised by torchao. Each is also timed under framejit in float32."""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from benchmarks import catalog, pretrained
from benchmarks.case import Case, Setting, Step, Wrap
from benchmarks.workloads import model as models

Use = Callable[[torch.nn.Module, Wrap], Step]

_NEW_TOKENS = 64


def __getattr__(name: str) -> Callable[[Setting], Case]:
    """The names are such as `bert_bf16` and `decode_int4`."""
    job, _, number_format = name.rpartition("_")
    if job in ("decode", "decode8", "prompt"):
        return functools.partial(_language_model, job, number_format)
    if job in catalog.GROUPS["model"]:
        return functools.partial(_forward, job, number_format)
    raise AttributeError(name)


def _narrowed(model: torch.nn.Module, number_format: str) -> torch.nn.Module:
    model = copy.deepcopy(model)
    if number_format == "bf16":
        return model.bfloat16()
    from torchao import quantization

    if number_format == "int4":
        from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

        config = PrototypeInt4WeightOnlyConfig(group_size=32)
    elif number_format == "int8":
        config = quantization.Int8WeightOnlyConfig()
    else:
        config = quantization.Int8DynamicActivationInt8WeightConfig()
    quantization.quantize_(model, config)
    return model


def _case(model: torch.nn.Module, number_format: str, use: Use, **options: object) -> Case:
    def in_float32() -> Step:
        import framejit

        return use(model, framejit.jit)

    if number_format == "float32":
        return Case(functools.partial(use, model), **options)
    bind = functools.partial(use, _narrowed(model, number_format))
    reference, variants = use(model, lambda target: target), {"framejit, float32": in_float32}
    return Case(bind, number_format=number_format, reference=reference, variants=variants, **options)


def _forward(name: str, number_format: str, setting: Setting) -> Case:
    plain = getattr(models, name)(setting)
    first_output, (x,) = plain.export

    def use(model: torch.nn.Module, wrap: Wrap) -> Step:
        wrapped, given = wrap(model), x.to(model.dtype) if x.is_floating_point() else x
        return lambda _: wrapped(given, **first_output.options)[0]

    return replace(_case(first_output.model, number_format, use), export=plain.export, fullgraph=True)


def _language_model(job: str, number_format: str, setting: Setting) -> Case:
    batch = 8 if job == "decode8" else 1
    prompt = pretrained.tokens(batch, 512 if job == "prompt" else 1, setting)
    new_tokens = 1 if job == "prompt" else _NEW_TOKENS
    options = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "do_sample": False, "disable_compile": True}
    # Later tokens may differ by rounding, so the first one's scores are what is compared.
    options |= {"attention_mask": torch.ones_like(prompt), "return_dict_in_generate": True, "output_logits": True}

    def use(model: torch.nn.Module, wrap: Wrap) -> Step:
        wrapped = wrap(model)
        return lambda _: wrapped.generate(prompt, **options).logits[0]

    tokens = prompt.numel() if job == "prompt" else batch * new_tokens
    return _case(pretrained.load("smollm2", setting), number_format, use, tokens=tokens, checked_steps=1)
