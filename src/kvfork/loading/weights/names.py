"""The other names under which a spec's tensors are saved: see transformers' `conversion_mapping`.

A text model may be saved bare, under `model.`, or in a wrapper, where the order of `model.` and
`language_model.` has changed over time. Experts may be saved one by one, and some modules are
published under other names than they have in memory.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from kvfork.loading.weights.mxfp4 import Mxfp4
from kvfork.models.spec import ModelSpec

_PREFIX = re.compile(r"^(?:(?:model|language_model)\.)*")
_RENAMED = (
    (re.compile(r"\.block_sparse_moe\."), ".mlp."),  # Mixtral
    (re.compile(r"(\.experts\.\d+)\.w1\."), r"\1.gate_proj."),  # Mixtral and LFM2
    (re.compile(r"(\.experts\.\d+)\.w3\."), r"\1.up_proj."),
    (re.compile(r"(\.experts\.\d+)\.w2\."), r"\1.down_proj."),
    (re.compile(r"\.self_attn\.gate_proj\."), ".self_attn.g_proj."),  # LFM3
)
# For a tensor of stacked experts, the modules of one expert whose rows it joins.
_EXPERT_MODULES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Place(NamedTuple):
    """Where a tensor goes: in the place of a whole one, or as one of an expert's matrices."""

    name: str
    expert: int | None = None
    matrix: int = 0


class Naming(Protocol):
    """The names that a running model takes new tensors under."""

    stacks: Mapping[str, int]  # The tensors that stack experts, with the matrices that each joins.

    def place(self, stored: str) -> Place | None:
        """None if it is known to play no part."""


class Names:
    def __init__(self, spec: ModelSpec) -> None:
        self._unused = spec.unused
        self._experts = {
            name: _expert_names(name, parts[0].stored[0])
            for name, parts in spec.weights.items()
            if parts[0].matrix and len(parts[0].stored) == 3 and not parts[0].transposed
        }
        self.stacks: Mapping[str, int] = {
            name: len(stack[0]) for name, stack in self._experts.items() if stack
        }
        self._one_by_one = {
            part: Place(name, expert, matrix)
            for name, stack in self._experts.items()
            for expert, one in enumerate(stack)
            for matrix, part in enumerate(one)
        }
        transposed = (name for name, parts in spec.weights.items() if parts[0].transposed)
        packed = (part for name in transposed for part in Mxfp4.names(name))
        names = *spec.shapes(), *spec.ties(), *self._one_by_one, *packed
        self._own = {_PREFIX.sub("", name): name for name in names}

    def own(self, stored: str) -> str | None:
        """The name that it has in the spec or in `experts`, if any."""
        name = _PREFIX.sub("", stored)
        return self._own.get(name) or self._own.get(_renamed(name))

    def place(self, stored: str) -> Place | None:
        if (own := self.own(stored)) is None:
            return None if self.unused(stored) else Place(stored)
        return self._one_by_one.get(own, Place(own))

    def unused(self, stored: str) -> bool:
        """Whether it is known to play no part in the text model."""
        return any(re.search(pattern, stored) for pattern in self._unused)

    def experts(self, name: str) -> list[tuple[str, ...]]:
        """If the tensor stacks experts: for each, the tensors that it may be saved as instead."""
        return self._experts.get(name, [])

    def match(self, stored: Iterable[str]) -> tuple[dict[str, str], list[str]]:
        """The stored name for each own name that is there, and the stored names not expected."""
        found: dict[str, str] = {}
        extra = []
        for name in stored:
            if (own := self.own(name)) is None:
                extra += [] if self.unused(name) else [name]
            elif found.setdefault(own, name) != name:
                raise ValueError(f"{found[own]} and {name} are two names of one tensor")
        return found, extra


def _renamed(name: str) -> str:
    for published, own in _RENAMED:
        name = published.sub(own, name)
    return name


def _expert_names(name: str, count: int) -> list[tuple[str, ...]]:
    stack, _, last = name.rpartition(".")
    modules = _EXPERT_MODULES.get(last, ())
    names = (tuple(f"{stack}.{index}.{one}.weight" for one in modules) for index in range(count))
    return list(names) if modules else []
