"""Checks new weights for a running model, before any is written."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from kvfork.loading.weights.checks import check_tensor, equal
from kvfork.loading.weights.names import Naming, Place
from kvfork.loading.weights.settings import Settings
from kvfork.models.families import spec_of_loaded
from kvfork.models.pieces import Piece
from kvfork.models.spec import ModelSpec, map_weights

if TYPE_CHECKING:
    from kvfork.loading.weights.live import LiveModel

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class WeightUpdate:
    """Checked weights. `sources` gives, for each place in the model, a name in `tensors`."""

    tensors: Mapping[str, Tensor]
    sources: Mapping[Place, str]
    stacks: Mapping[str, list[Place]]  # The places that make up each tensor of stacked experts.

    def places(self) -> list[Place]:
        """All that it writes to, alike whether experts come stacked or one by one."""
        whole = [place for place in self.sources if place.expert is None]
        parts = [part for place in whole for part in self.stacks.get(place.name, [place])]
        return parts + [place for place in self.sources if place.expert is not None]

    def pieces(self) -> Iterator[Piece]:
        for (name, expert, matrix), source in self.sources.items():
            tensor = self.tensors[source]
            if expert is None:
                yield Piece(name, tensor)
            else:
                outputs = range(matrix * len(tensor), (matrix + 1) * len(tensor))
                yield Piece(name, tensor[None], expert, outputs)


@dataclass(frozen=True)
class WeightChecker:
    """What the running model was loaded with."""

    shapes: Mapping[str, tuple[int, ...]]
    ties: Mapping[str, str]  # Other names of tensors in `shapes`.
    settings: Settings
    names: Naming
    spec: ModelSpec | None = None  # Of a native model.
    fixed: str | None = None  # As in `SpecWeights`.
    takes_adapters: bool = True  # False if it would round their updates away, unasked.

    def check(self, weights: nn.Module | NamedTensors) -> WeightUpdate:
        """A model must have every tensor; named tensors may be any of them."""
        if self.fixed:
            raise ValueError(
                f"load_weights cannot replace the weights of {self.fixed}: make the LLM from a "
                "checkpoint in 16 or 32 bits, perhaps with quantization='int8' or 'int4'"
            )
        if not isinstance(weights, nn.Module):
            tensors = self._gathered(weights)
            return self._match(tensors, tensors)
        from kvfork.loading.weights.live import LiveModel

        live = LiveModel(weights)
        if live.has_adapters and not self.takes_adapters:
            raise ValueError(
                "this LLM holds 16-bit weights, which would round a PEFT adapter's small updates "
                "away: make it from the PEFT model, or with dtype='float32'. Naming a 16-bit "
                "dtype accepts the rounding"
            )
        if difference := self._difference(live):
            raise ValueError(f"the model has {difference}")
        update = self._match(live, live.stored)
        for name in self.shapes:
            if Place(name) not in update.sources:
                raise ValueError(f"the model has no tensor {name}")
        return update

    def _difference(self, live: "LiveModel") -> str | None:
        """A spec has all that a native model computes, so beside an equal one no setting counts."""
        difference = Settings.of(live.config).difference(self.settings)
        if difference and self.spec and (theirs := spec_of_loaded(live.config)):
            return None if _arithmetic(theirs) == _arithmetic(self.spec) else difference
        return difference

    def _gathered(self, weights: Any) -> dict[str, Tensor]:
        """A source that makes its tensors as they are asked for may reuse one buffer for all."""
        refusal = TypeError(
            f"weights must be a model, a dict or (name, tensor) pairs, not {type(weights).__name__}"
        )
        pairs = weights
        if hasattr(weights, "keys"):
            pairs = ((name, weights[name]) for name in weights.keys())  # noqa: SIM118
        if not isinstance(pairs, Iterable):
            raise refusal
        held = type(weights) in (dict, OrderedDict, list, tuple)
        tensors, count = {}, 0
        for count, pair in enumerate(pairs, 1):  # noqa: B007
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise refusal
            name, tensor = str(pair[0]), pair[1]
            if self._place(name, tensor):
                # On the host, since a trainer leaves little room on its device.
                tensors[name] = tensor if held else tensor.detach().to("cpu", copy=True)
        if not count:  # Most likely an iterator that was used before.
            raise ValueError("weights is empty")
        return tensors

    def _place(self, name: str, tensor: Tensor) -> Place | None:
        """Of a tensor that fits there. None if the model has no use for it."""
        if (place := self.names.place(name)) is None:
            return None
        place = place._replace(name=self.ties.get(place.name, place.name))
        shape = self.shapes.get(place.name)
        if shape is None or (place.expert is not None and place.expert >= shape[0]):
            peft = name.startswith("base_model.") or "lora_" in name
            hint = ": for a PEFT adapter, pass the model itself" if peft else ""
            raise ValueError(f"unknown tensor name {name!r}{hint}")
        if place.expert is not None:
            shape = shape[1] // self.names.stacks[place.name], shape[2]
        check_tensor(name, tensor, shape)
        return place

    def _match(self, tensors: Mapping[str, Tensor], stored: Mapping[str, Tensor]) -> WeightUpdate:
        sources: dict[Place, str] = {}
        for name, tensor in stored.items():
            if place := self._place(name, tensor):
                other = sources.setdefault(place, name)
                if other != name and not equal(tensors[other], tensors[name]):
                    raise ValueError(f"{name} and {other} differ, but are one tensor in this LLM")
        for place, name in sources.items():
            if place.expert is not None and (stack := sources.get(Place(place.name))):
                raise ValueError(f"{name} is a part of {stack}: give one or the other")
        stacks = {
            name: [Place(name, e, m) for e in range(self.shapes[name][0]) for m in range(joined)]
            for name, joined in self.names.stacks.items()
        }
        return WeightUpdate(tensors, sources, stacks)


def _arithmetic(spec: ModelSpec) -> ModelSpec:
    """Without what its tensors are called and kept in."""
    bare = replace(spec, context=0, tied=False, unused=())
    return map_weights(bare, lambda weight: replace(weight, name="", format=None))
