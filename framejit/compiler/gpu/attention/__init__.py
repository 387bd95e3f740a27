"""The template for `flex_attention`, forward and backward."""
