"""A GGUF file as a model."""

from pathlib import Path

from kvfork.loading.gguf.configs import config_of
from kvfork.loading.gguf.header import Header, blaming
from kvfork.loading.gguf.tensors import bind
from kvfork.models.families import spec_of


class GgufModel:
    """All but its tokenizer is checked here, and no weight is read."""

    def __init__(self, path: Path) -> None:
        self.header = Header(path)
        with blaming(self.header.path):
            self.config = config_of(self.header)
            spec = spec_of(self.config)
            assert spec
            self.named = spec
            self.binding = bind(spec, self.header)
