"""Branches in a file. docs/branches.md has its format."""
