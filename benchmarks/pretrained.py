"""The pretrained models, unmodified from transformers."""

from __future__ import annotations

import torch
import transformers

from benchmarks.case import Setting

# The name on the hub, the model's class, and how its config differs from that class's default.
MODELS = {
    "minilm": (
        "sentence-transformers/all-MiniLM-L6-v2",
        "BertModel",
        {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
    ),
    "bert": ("google-bert/bert-base-uncased", "BertModel", {}),
    "distilgpt2": ("distilbert/distilgpt2", "GPT2LMHeadModel", {"n_layer": 6}),
    "resnet50": ("microsoft/resnet-50", "ResNetForImageClassification", {"num_labels": 1000}),
    "smollm2": (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "LlamaForCausalLM",
        {
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_attention_heads": 9,
            "num_hidden_layers": 30,
            "num_key_value_heads": 3,
            "tie_word_embeddings": True,
            "vocab_size": 49152,
        },
    ),
    "t5": ("google-t5/t5-small", "T5ForConditionalGeneration", {"decoder_start_token_id": 0}),
}


def load(name: str, setting: Setting) -> torch.nn.Module:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    repository, class_name, config = MODELS[name]
    model_class = getattr(transformers, class_name)
    if setting.from_configs:
        model = model_class(model_class.config_class(**config))
    else:
        model = model_class.from_pretrained(repository, dtype=torch.float32)
    return model.eval().to(setting.device)


def tokens(batch: int, length: int, setting: Setting) -> torch.Tensor:
    return torch.randint(1000, 20000, (batch, length)).to(setting.device)
