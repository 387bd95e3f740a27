"""llama.cpp as a rival: `llama-bench` on a model with SmolLM2's sizes and random weights."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path

import gguf
import numpy as np

from benchmarks.pretrained import MODELS

_TYPES = {"float32": "F32", "bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


def seconds(program: str, folder: Path, workload: str, tokens: int, threads: int) -> float:
    """The median time that it takes to read a prompt of this many tokens, or to generate as many."""
    job, number_format = workload.split("-")
    model = folder / f"smollm2-{number_format}.gguf"
    if not model.exists():
        folder.mkdir(parents=True, exist_ok=True)
        _write_model(model.with_suffix(".unfinished"), gguf.GGMLQuantizationType[_TYPES[number_format]]).replace(model)
    prompt, new = (tokens, 0) if job == "prompt" else (0, tokens)
    command = [program, "-m", model, "-t", str(threads), "-p", str(prompt), "-n", str(new), "-r", "3", "-o", "json"]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return float(np.median(result["samples_ns"])) / 1e9


def _write_model(path: Path, number_type: gguf.GGMLQuantizationType) -> Path:
    config, random = MODELS["smollm2"][2], np.random.default_rng(0)
    width, hidden, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    keys = width // heads * config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("no_vocab")
    matrices, norms = {"token_embd": (config["vocab_size"], width)}, ["output_norm"]
    layer = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width), "attn_output": (width, width)}
    layer |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    for number in range(config["num_hidden_layers"]):
        matrices |= {f"blk.{number}.{name}": sizes for name, sizes in layer.items()}
        norms += [f"blk.{number}.attn_norm", f"blk.{number}.ffn_norm"]
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    for name, sizes in matrices.items():
        weights = gguf.quantize(0.02 * random.standard_normal(sizes, np.float32), number_type)
        writer.add_tensor(f"{name}.weight", weights, raw_dtype=number_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
