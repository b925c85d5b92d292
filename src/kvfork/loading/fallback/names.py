"""The names under which `save_pretrained` writes a model's tensors, where they are not its own."""

import re
from collections.abc import Mapping
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from kvfork.loading.weights.names import Place

# What transformers does to matrices that were saved expert by expert.
_STACKING = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


class SavedNames:
    def __init__(self, model: Any) -> None:
        conversions = get_model_conversion_mapping(model)
        self._renamings = [one for one in conversions if isinstance(one, WeightRenaming)]
        self._stackers = [
            one
            for one in conversions
            if isinstance(one, WeightConverter)
            and [(type(op).__name__, getattr(op, "dim", 0)) for op in one.operations] in _STACKING
        ]
        tensors = model.state_dict()
        self._own = set(tensors)
        self.stacks: Mapping[str, int] = {
            name: len(one.source_patterns)
            for name, tensor in tensors.items()
            for one in self._stackers
            if tensor.ndim == 3 and name.endswith(one.target_patterns[0])
        }

    def place(self, stored: str) -> Place:
        if stored in self._own:
            return Place(stored)
        name, pattern = rename_source_key(stored, self._renamings, self._stackers)
        if pattern is None:
            return Place(name if name in self._own else stored)
        patterns = next(o.source_patterns for o in self._stackers if pattern in o.source_patterns)
        numbers = re.findall(r"\.(\d+)\.", stored)
        if name not in self.stacks or not numbers:
            return Place(stored)
        return Place(name, int(numbers[-1]), patterns.index(pattern))
