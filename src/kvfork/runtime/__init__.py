"""Runs a step on tensors."""
