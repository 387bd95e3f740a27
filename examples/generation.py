"""Generate text with a compiled model. The argument names another one, on the Hugging Face hub or in a folder."""

import sys
import time

from transformers import AutoModelForCausalLM, AutoTokenizer

import framejit

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(name)
fast = framejit.jit(AutoModelForCausalLM.from_pretrained(name))

# The first prompts compile; then one graph serves every length.
for prompt in ("A compiler is", "The best thing about a small program is", "Once upon a time"):
    start = time.perf_counter()
    tokens = fast.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=16, do_sample=False)
    print(f"{time.perf_counter() - start:5.2f} s  {tokenizer.decode(tokens[0])!r}")
print(framejit.stats(fast))
