"""Records the backward graphs, and chooses what the forward saves for them."""
