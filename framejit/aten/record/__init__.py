"""Records a captured graph as functional ATen operators."""
