"""Blocks and scheduling: standard library only, with no tensors, clock, randomness or I/O."""
