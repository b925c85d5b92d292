"""Attention over the pool's blocks, and sampling, behind one interface."""
