"""The Triton backend and its decoder. Nothing here is imported until that backend is chosen."""
