"""Structured output: from a schema or a pattern to the tokens that may follow."""
