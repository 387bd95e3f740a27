"""From a captured graph to functional ATen graphs for its forward and backward, and the code that runs them."""
