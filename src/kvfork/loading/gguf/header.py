"""The settings and tensors of a model, which may be split over several files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvfork.loading.gguf.paths import parts
from kvfork.loading.gguf.reader import StoredTensor, read_header
from kvfork.loading.gguf.settings import Settings

# Who made the file, and how.
_DESCRIPTIVE = "general", "quantize", "mradermacher"


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OSError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None


class Header:
    def __init__(self, path: Path) -> None:
        """`path` is that of any part."""
        paths = [path.with_name(name) for name in parts(path.name)]
        self.path = paths[0]
        self.tensors: dict[str, StoredTensor] = {}
        for index, part in enumerate(paths):
            with blaming(part):
                values, tensors = read_header(part)
                split = Settings(values, "split.")
                place = split.size("no", 0, 0), split.size("count", 1, 0) or 1
                if place != (index, len(paths)):
                    raise ValueError(
                        f"it is part {place[0] + 1} of {place[1]}, so its name must end in "
                        f"-{place[0] + 1:05}-of-{place[1]:05}.gguf"
                    )
                if twice := tensors.keys() & self.tensors.keys():
                    raise ValueError(f"an earlier part has {min(twice)} too")
            self.tensors |= tensors
            if index == 0:
                self._values = values
        with blaming(self.path):
            self.architecture = self.settings("general.").typed("architecture", str)
            self._check()

    def settings(self, prefix: str) -> Settings:
        return Settings(self._values, prefix)

    def _check(self) -> None:
        self.settings("general.").require("type", "model")
        self.settings("general.").require("quantization_version", 2)
        split, found = self.settings("split."), len(self.tensors)
        if (count := split.size("tensors.count", found, 0)) != found:
            raise ValueError(f"split.tensors.count is {count}, but its parts have {found} tensors")
        split.check_all_read("no|count")
        known = *_DESCRIPTIVE, "split", "tokenizer", re.escape(self.architecture)
        self.settings("").check_all_read(rf"({'|'.join(known)})\..*")
