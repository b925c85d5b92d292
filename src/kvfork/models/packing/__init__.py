"""The fields of a quantised matrix as tensors: making them, and reading them."""
