"""Matrices that a checkpoint has in several tensors: codes, scales and the like."""
