"""Greedy decoding with a KV cache, on prompts of different lengths."""

import copy

import torch

from benchmarks import pretrained
from benchmarks.case import Case, Setting, Step, Wrap, weight_bytes

_NEW_TOKENS = 32
_CHECKED_LENGTHS = (9, 14, 21)
_TIMED_LENGTHS = (12, 25, 7, 18, 30)


def _generate(name: str, setting: Setting, **cache: str) -> Case:
    model = pretrained.load(name, setting)
    prompts = [pretrained.tokens(1, length, setting) for length in _CHECKED_LENGTHS + _TIMED_LENGTHS]
    # On a GPU, transformers would otherwise use torch.compile for every contender.
    options = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS, "disable_compile": True, **cache}

    def bind(wrap: Wrap) -> Step:
        wrapped = wrap(copy.copy(model))
        if hasattr(wrapped, "_orig_mod"):  # torch.compile's wrapper hands `generate` to the uncompiled model
            wrapped = wrapped._orig_mod
            wrapped.forward = wrap(wrapped.forward)

        def step(number: int) -> torch.Tensor:
            prompt = prompts[number]
            return wrapped.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **options)

        return step

    per_token = weight_bytes(model.decoder, model.lm_head) if model.config.is_encoder_decoder else weight_bytes(model)
    return Case(
        bind,
        traffic=_NEW_TOKENS * per_token,
        checked_steps=len(_CHECKED_LENGTHS),
        distinct_steps=len(_TIMED_LENGTHS),
        tokens=_NEW_TOKENS,
    )


def smollm2_default_cache(setting: Setting) -> Case:
    return _generate("smollm2", setting)


def smollm2_static_cache(setting: Setting) -> Case:
    return _generate("smollm2", setting, cache_implementation="static")


def t5_default_cache(setting: Setting) -> Case:
    return _generate("t5", setting)


def t5_static_cache(setting: Setting) -> Case:
    return _generate("t5", setting, cache_implementation="static")
