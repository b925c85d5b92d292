"""From a GGUF file's header to a spec. Nothing here imports torch, since the planner reads it too.

Importing the `gguf` package takes a while, so only `paths` is imported before a file is found.
"""
