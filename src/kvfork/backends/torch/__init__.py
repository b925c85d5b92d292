"""The portable backend, in PyTorch operators. The Triton backend builds on its parts."""
