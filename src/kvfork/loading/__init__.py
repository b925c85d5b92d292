"""The one way from arguments to an engine. `loader.py` is where it begins."""
