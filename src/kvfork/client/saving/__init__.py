"""Branches in a file. docs/search.md has its format."""
