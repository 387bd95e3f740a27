"""Compile an unmodified pretrained model. The argument names another one, on the Hugging Face hub or in a folder."""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

import framejit

name = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
model = AutoModel.from_pretrained(name).eval()
batch = AutoTokenizer.from_pretrained(name)(
    ["A JIT for PyTorch.", "The same, only faster."], padding=True, return_tensors="pt"
)

fast = framejit.jit(model, fullgraph=True)
with torch.no_grad():
    difference = fast(**batch).last_hidden_state - model(**batch).last_hidden_state
    print(f"largest difference from eager: {difference.abs().max():.1e}")
    print(framejit.bench(fast, **batch))
print(framejit.stats(fast))
