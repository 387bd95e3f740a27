"""Turns ATen's products, convolutions and attention into templates."""
