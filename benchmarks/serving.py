"""What a server needs: mixed requests from several threads, whole pipelines, and many versions.

    python -m benchmarks.serving [mixed] [background] [pipelines] [versions] [--small] [--requests 500]

docs/serving.md has the figures. The exit status is 1 if a check fails.
"""

from __future__ import annotations

import argparse
import dataclasses
import gc
import itertools
import os
import random
import statistics
import sys
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import peft
import torch
import transformers

import framejit
from benchmarks.pretrained import MODELS

THREADS, ADAPTERS, NEW_TOKENS = 4, 20, 8
MOST_REQUESTS = 2000  # to wait through for a compile in the background
SMALL = {"hidden_size": 144, "intermediate_size": 384, "num_hidden_layers": 4, "vocab_size": 4096}
PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::convolution", "aten::_scaled_dot_product")
GRAPH = "a compiled graph"


class Request(NamedTuple):
    adapter: str
    batch: int
    length: int
    is_padded: bool
    search: str
    has_static_cache: bool


class Answer(NamedTuple):
    tokens: list[list[int]]
    seconds: float


def language_model(small: bool, adapters: int) -> Any:
    torch.manual_seed(0)
    repository, _, sizes = MODELS["smollm2"]
    if small:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | SMALL))
    else:
        model = transformers.LlamaForCausalLM.from_pretrained(repository, dtype=torch.float32)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config, adapter_name="adapter0")
    for number in range(1, adapters):
        adapted.add_adapter(f"adapter{number}", config)
    return adapted.eval()


def rounds_of_requests(count: int) -> list[list[Request]]:
    """PEFT has one active adapter for all threads, so the requests that run together share one."""
    choices, rounds = random.Random(0), []
    for _ in range(count // THREADS):
        adapter = f"adapter{choices.randrange(ADAPTERS)}"
        kinds = ([1, 1, 2, 3, 4], range(4, 40), [False, True], ["greedy", "greedy", "beams", "sampling"], [False, True])
        rounds.append([Request(adapter, *map(choices.choice, kinds)) for _ in range(THREADS)])  # type: ignore[arg-type]
    return rounds


def answer(model: Any, request: Request) -> Answer:
    ids = torch.randint(3, 4000, request[1:3], generator=torch.Generator().manual_seed(request.length))
    mask = torch.ones_like(ids)
    mask[0, : 2 * request.is_padded] = 0
    options: dict[str, Any] = {"num_beams": 1 + (request.search == "beams"), "do_sample": request.search == "sampling"}
    if request.has_static_cache:
        options["cache"] = transformers.StaticCache(model.config, request.length + NEW_TOKENS)
    start = time.perf_counter()
    tokens = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=NEW_TOKENS, pad_token_id=0, **options)
    return Answer([] if options["do_sample"] else tokens.tolist(), time.perf_counter() - start)


def serve(model: Any, rounds: list[list[Request]]) -> Iterator[list[Answer]]:
    with ThreadPoolExecutor(THREADS) as pool:
        for requests in rounds:
            model.set_adapter(requests[0].adapter)
            yield list(pool.map(answer, [model] * THREADS, requests))


def resident_megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) / 256


def mixed(options: argparse.Namespace) -> bool:
    model, rounds = language_model(options.small, ADAPTERS), rounds_of_requests(options.requests)
    expected = [one for answers in serve(model, rounds) for one in answers]
    fast = framejit.jit(model)
    with warnings.catch_warnings(record=True, action="always", category=framejit.FramejitWarning) as caught:
        first = [one for answers in serve(fast, rounds) for one in answers]
        memory, graphs = resident_megabytes(), framejit.stats(fast).graphs
        again = [one for answers in serve(fast, rounds) for one in answers]
    warned = [warning for warning in caught or () if warning.category is framejit.FramejitWarning]
    growth, stats = resident_megabytes() - memory, framejit.stats(fast)
    wrong = sum(ours.tokens != eagers.tokens for ours, eagers in zip(first + again, expected * 2, strict=True))
    speedup = sum(one.seconds for one in expected) / sum(one.seconds for one in again)
    print(f"mixed: {len(first)} requests, served twice. {wrong} differ from eager, {len(warned)} warnings")
    print(f"  {graphs} graphs and {stats.breaks} breaks in {stats.compile_seconds:.0f} s of compiling")
    print(f"  second pass: {stats.graphs - graphs} graphs, {growth:+.0f} MB, {speedup:.2f} times eager")
    return not wrong and not warned and growth < 0.02 * memory


def background(options: argparse.Namespace) -> bool:
    """Each request is held against its own median time in three runs of eager.

    The requests are served again until a compile has ended among them. Eager then serves as many, as the control.
    """
    model, rounds = language_model(options.small, ADAPTERS), rounds_of_requests(options.requests)
    runs = [[*itertools.chain(*serve(model, rounds))] for _ in range(3)]
    medians = [statistics.median(one.seconds for one in answers) for answers in zip(*runs, strict=True)]
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, FRAMEJIT_CACHE_DIR=folder):
        fast, served = framejit.jit(model, on_miss="background"), list[Answer]()
        while not (graphs := framejit.stats(fast).graphs) and len(served) < MOST_REQUESTS:
            served += itertools.chain(*serve(fast, rounds))
        framejit.reset()
    control = [*itertools.chain(*serve(model, rounds * (len(served) // len(medians))))]

    def worst(name: str, answers: list[Answer]) -> float:
        ratios = [one.seconds / median for one, median in zip(answers, itertools.cycle(medians))]
        figures = f"median {statistics.median(ratios):.2f}, worst {max(ratios):.2f}"
        print(f"  {name}, over eager's median time: {figures}, {sum(ratio > 2 for ratio in ratios)} over 2")
        return max(ratios)

    wrong = sum(ours.tokens != eagers.tokens for ours, eagers in zip(served, control, strict=True))
    print(f"background: {wrong} of {len(served)} requests differ from eager, {graphs} graphs compiled meanwhile")
    worst("eager again, the control", control)
    return worst("framejit", served) <= 2 and not wrong and graphs > 0


def _marked(module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    compiled = framejit.backends.native().compile_fn(module, inputs)

    def run(*inputs: Any) -> Any:
        with torch.profiler.record_function(GRAPH):
            return compiled(*inputs)

    return run


def eager_products(job: Callable[[], Any]) -> int:
    def is_in_graph(event: Any) -> bool:
        return event is not None and (event.name == GRAPH or is_in_graph(event.cpu_parent))

    with torch.profiler.profile() as profile:
        job()
    return sum(event.name.startswith(PRODUCTS) and not is_in_graph(event) for event in profile.events() or ())


def _whisper(jit: Callable[[Any], Any], small: bool) -> Callable[[], Any]:
    kind = transformers.WhisperForConditionalGeneration
    sizes = {"d_model": 48, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 50}
    model = kind(transformers.WhisperConfig(**sizes)) if small else kind.from_pretrained("openai/whisper-tiny")
    fast, features = jit(model.eval()), torch.randn(1, 80, 2 * model.config.max_source_positions)
    return lambda: fast.generate(features, max_new_tokens=4)


def _t5(jit: Callable[[Any], Any], small: bool) -> Callable[[], Any]:
    kind = transformers.T5ForConditionalGeneration
    config = transformers.T5Config(d_model=32, d_kv=8, d_ff=64, num_layers=2, decoder_start_token_id=0)
    fast = jit((kind(config) if small else kind.from_pretrained(MODELS["t5"][0])).eval())
    return lambda: fast.generate(torch.arange(5, 25).view(2, 10), max_new_tokens=4)


def _lora(jit: Callable[[Any], Any], small: bool) -> Callable[[], Any]:
    fast = jit(language_model(small, adapters=1))
    return lambda: torch.tensor(answer(fast, Request("adapter0", 2, 8, True, "greedy", False)).tokens)


def _diffusion(jit: Callable[[Any], Any], small: bool) -> Callable[[], Any]:
    """Stable Diffusion's pipeline, with small random models."""
    import diffusers

    blocks = {"block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 8}
    down, up = ("CrossAttnDownBlock2D", "DownBlock2D"), ("UpBlock2D", "CrossAttnUpBlock2D")
    unet = diffusers.UNet2DConditionModel(8, down_block_types=down, up_block_types=up, cross_attention_dim=16, **blocks)
    down, up = ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2
    vae = diffusers.AutoencoderKL(down_block_types=down, up_block_types=up, **blocks)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    pipeline = diffusers.StableDiffusionImg2ImgPipeline(
        vae=vae.eval(), unet=unet.eval(), scheduler=scheduler, requires_safety_checker=False, **parts
    )
    pipeline.set_progress_bar_config(disable=True)
    pipeline.unet, pipeline.vae = jit(pipeline.unet), jit(pipeline.vae)
    prompts = {"prompt_embeds": torch.randn(1, 4, 16), "negative_prompt_embeds": torch.zeros(1, 4, 16)}
    arguments = {"image": torch.rand(1, 3, 16, 16), "num_inference_steps": 3, "output_type": "pt", **prompts}
    return lambda: pipeline(**arguments, generator=torch.Generator().manual_seed(0)).images


def pipelines(options: argparse.Namespace) -> bool:
    backend, is_right = dataclasses.replace(framejit.backends.native(), compile_fn=_marked), True
    for name, build in {"Whisper": _whisper, "T5": _t5, "PEFT": _lora, "diffusion": _diffusion}.items():
        jobs = []
        for jit in (lambda model: model, framejit.jit(backend=backend)):
            torch.manual_seed(0)
            jobs.append(build(jit, options.small))
        framejit.reset()
        agrees = torch.allclose(jobs[0]().double(), jobs[1]().double(), atol=1e-3)
        jobs[1]()
        before, left, stats = *map(eager_products, jobs), framejit.stats()
        print(f"{name}: {left} of {before} products and convolutions run eagerly, with {stats.graphs} graphs")
        is_right &= agrees and not left
        if not agrees:
            print("  its results differ from eager's")
    return is_right


def versions(options: argparse.Namespace) -> bool:
    """The time of a call that runs the newest version."""

    def by_name(x: torch.Tensor, name: str) -> torch.Tensor:
        return x + 1 if name.startswith("v") else x

    ratios = []
    for varied in ("name", "shape"):
        calls = []
        for count in (2, 50):
            fast = framejit.jit(by_name, dynamic=False, max_versions=count)
            for number in reversed(range(count)):
                arguments = torch.ones(8 + number * (varied == "shape")), f"v{number * (varied == 'name')}"
                fast(*arguments)
            calls.append(timeit.Timer("fast(*arguments)", globals={"fast": fast, "arguments": arguments}))
        few, many = map(min, zip(*([call.timeit(10_000) * 100 for call in calls] for _ in range(20)), strict=True))
        print(f"versions that differ in a {varied}: {few:.2f} us a call with 2, {many:.2f} us with 50")
        ratios.append(many / few)
        framejit.reset()
    return max(ratios) < 1.15


def main() -> int:
    checks = {check.__name__: check for check in (mixed, background, pipelines, versions)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="CHECK", help=f"of {', '.join(checks)} (default: all)")
    parser.add_argument("--small", action="store_true", help="small random models, with no download")
    parser.add_argument("--requests", type=int, default=500)
    options = parser.parse_args()
    if unknown := set(options.names) - set(checks):
        parser.error(f"there is no check named {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failed = [name for name in options.names or checks if not checks[name](options)]
    if failed:
        print(f"failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
