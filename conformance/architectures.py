"""Jits transformers' architectures, shrunk from their configs: `python -m conformance.architectures`.

An architecture counts if its shrunk form runs in eager. It must then give eager's outputs, as one graph.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import warnings
from collections import Counter

import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto import modeling_auto

import framejit

TARGET_SHARE = 0.95
TIME_LIMIT_S = 180
MEMORY_LIMIT = 12 * 2**30
MAX_PARAMETERS = 40_000_000

SMALL = {
    name: size
    for size, names in {
        2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers",
        4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
        "num_key_value_heads num_experts num_local_experts n_routed_experts",
        16: "head_dim d_kv kv_lora_rank q_lora_rank v_head_dim",
        8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
        64: "hidden_size d_model n_embd embedding_size emb_dim dim word_embed_proj_dim",
        96: "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff hidden_dim moe_intermediate_size n_inner",
        200: "vocab_size",
    }.items()
    for name in names.split()
} | {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
TOKEN_IDS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")
OTHERS = {
    "vision": "vit deit beit resnet convnext convnextv2 regnet mobilenet_v1 mobilenet_v2 swin dinov2 poolformer bit",
    "speech": "wav2vec2 hubert wavlm data2vec-audio whisper",
    "encoder-decoder": "t5 mt5 bart mbart marian pegasus blenderbot m2m_100",
}


def shrunk_config(model_type):
    default = transformers.AutoConfig.for_model(model_type)
    settings = default.to_dict()
    sizes = {name: size for name, size in SMALL.items() if type(settings.get(name)) is int}
    ids = {name: 1 for name in TOKEN_IDS if settings.get(name) is not None}
    return transformers.AutoConfig.for_model(model_type, **sizes, **ids)


def inputs_for(family, config):
    tokens, mask = torch.randint(3, 100, (2, 8)), torch.ones(2, 8, dtype=torch.long)
    mask[1, 5:] = 0
    if family == "vision":
        side = getattr(config, "image_size", 64)
        return {"pixel_values": torch.randn(1, 3, side, side)}
    if config.model_type == "whisper":
        return {"input_features": torch.randn(2, config.num_mel_bins, 3000), "decoder_input_ids": tokens}
    if family == "speech":
        return {"input_values": torch.randn(2, 2000)}
    extra = {"decoder_input_ids": tokens} if family == "encoder-decoder" else {}
    return {"input_ids": tokens, "attention_mask": mask, **extra}


def build(family, model_type):
    loaders = {"causal": transformers.AutoModelForCausalLM, "masked": transformers.AutoModelForMaskedLM}
    loader, config = loaders.get(family, transformers.AutoModel), shrunk_config(model_type)
    with torch.device("meta"):
        if sum(parameter.numel() for parameter in loader.from_config(config).parameters()) > MAX_PARAMETERS:
            raise ValueError("it does not shrink")
    return loader.from_config(config).eval(), inputs_for(family, config)


def tensors_of(output):
    return [leaf for leaf in tree_leaves(dict(output)) if isinstance(leaf, torch.Tensor)]


@torch.no_grad()
def judge(family, model_type, backend):
    try:
        torch.manual_seed(0)
        model, inputs = build(family, model_type)
        model(**inputs)  # some models change themselves on their first call
        torch.manual_seed(0)
        expected = tensors_of(model(**inputs))
    except Exception as error:
        return "unbuildable", str(error)
    fast = framejit.jit(model, backend=backend)
    try:
        for _ in range(2):
            torch.manual_seed(0)
            torch.testing.assert_close(tensors_of(fast(**inputs)), expected, rtol=1e-3, atol=1e-3, equal_nan=True)
    except AssertionError as error:
        return "wrong", str(error)
    except Exception as error:
        return "crashed", f"{type(error).__name__}: {error}"
    report, stats = framejit.report(fast), framejit.stats(fast)
    if stats.graphs == 1 and not stats.breaks:
        return "one graph", ""
    causes = [f"{os.path.basename(b.filename)}:{b.lineno} {b.reason}" for b in report.breaks]
    return "broken up", "; ".join(causes[:2] or [recompile.reason for recompile in report.recompiles[:1]])


def judge_apart(*case):
    def run():
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT, MEMORY_LIMIT))
        verdict, detail = judge(*case)
        sender.send((verdict, detail[:1000]))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=run)
    child.start()
    child.join(TIME_LIMIT_S)
    child.kill()
    return receiver.recv() if receiver.poll() else ("crashed", f"no answer (exit code {child.exitcode})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these model types")
    parser.add_argument("--every", type=int, default=1, help="only every Nth architecture")
    parser.add_argument("--backend", default="native")
    options = parser.parse_args()
    os.environ["FRAMEJIT_STRICT"] = "1"
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)  # threads do not survive a fork
    judge("causal", "llama", options.backend)  # pays for the imports once
    cases = [("causal", name) for name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
    cases += [("masked", name) for name in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES]
    cases += [(family, name) for family, names in OTHERS.items() for name in names.split()]
    verdicts = Counter()
    for family, name in [case for case in cases if not options.names or case[1] in options.names][:: options.every]:
        verdict, detail = judge_apart(family, name, options.backend)
        verdicts[verdict] += 1
        if verdict not in ("one graph", "unbuildable"):
            print(f"{verdict}: {name} ({family}): {' '.join(detail.split())[:300]}", flush=True)
    unbuildable = verdicts.pop("unbuildable", 0)
    whole, total = verdicts["one graph"], verdicts.total()
    print(
        f"Architectures: {total} run, {whole} ({whole / total:.1%}) as one graph, {verdicts['wrong']} wrong, "
        f"{verdicts['crashed']} crashed; {unbuildable} more do not run in eager when shrunk"
    )
    return int(verdicts["wrong"] + verdicts["crashed"] > 0 or whole < TARGET_SHARE * total)


if __name__ == "__main__":
    sys.exit(main())
