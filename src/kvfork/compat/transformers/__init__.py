"""`model.generate(..., custom_generate=kvfork.hf_generate)`."""

from kvfork.compat.transformers.generate import hf_generate

__all__ = ["hf_generate"]
