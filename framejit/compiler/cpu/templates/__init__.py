"""Generated matrix products, convolutions and attention. docs/matmul-conv-attention.md describes them."""
