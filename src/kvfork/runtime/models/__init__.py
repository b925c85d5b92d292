"""Decoders that keep their cache in a backend."""
