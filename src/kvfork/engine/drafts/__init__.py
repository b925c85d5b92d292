"""Guesses at samples' next tokens, and how many of them a step runs."""
