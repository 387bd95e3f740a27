"""What runs at call time, around and between the compiled graphs."""
