"""What the tracer knows about torch: its operators, tensors, modes and control flow."""
