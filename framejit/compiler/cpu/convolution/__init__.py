"""Generated convolutions and their gradients."""
