"""Generated attention and its gradients."""
