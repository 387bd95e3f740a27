"""The kernel compiler: from a functional ATen graph to fused kernels."""
