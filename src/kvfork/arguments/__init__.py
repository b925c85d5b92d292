"""Checks of what users pass, with errors that name the argument and say what would do."""
