"""Generated matrix products."""
