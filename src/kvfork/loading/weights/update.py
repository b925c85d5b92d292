"""Checks new weights for a running model, before any is written."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from kvfork.loading.weights.checks import check_tensor, equal, named_pairs, whole
from kvfork.loading.weights.lora import CheckedAdapter, LoraTargets
from kvfork.loading.weights.names import Naming, Place
from kvfork.loading.weights.settings import Settings
from kvfork.models.families import spec_of_loaded
from kvfork.models.lora import Adapter
from kvfork.models.pieces import Piece
from kvfork.models.spec import ModelSpec, map_weights

if TYPE_CHECKING:
    from kvfork.loading.weights.live import LiveModel

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class WeightParts:
    """Tensors that are read in place, and what is known of them."""

    tensors: Mapping[str, Tensor]
    adapter: Adapter | None = None  # The model's own LoRA from now on, if that is to change.
    whole: bool = False  # The model is to have no others.
    config: PreTrainedConfig | None = None


@dataclass(frozen=True)
class WeightUpdate:
    """Checked weights. `sources` gives, for each place in the model, a name in `tensors`."""

    tensors: Mapping[str, Tensor]
    sources: Mapping[Place, str]
    stacks: Mapping[str, list[Place]]  # The places that make up each tensor of stacked experts.
    adapter: CheckedAdapter | None = None
    live: "LiveModel | None" = None
    alters_base: bool | None = None  # As in `LiveModel`, if they come from one.

    def only(self, names: Iterable[str]) -> "WeightUpdate":
        kept = set(names)
        return replace(
            self, sources={at: name for at, name in self.sources.items() if name in kept}
        )

    def places(self) -> list[Place]:
        """All that it writes to, alike whether experts come stacked or one by one."""
        wholes = [place for place in self.sources if place.expert is None]
        parts = [part for place in wholes for part in self.stacks.get(place.name, [place])]
        return parts + [place for place in self.sources if place.expert is not None]

    def pieces(self) -> Iterator[Piece]:
        for (name, expert, matrix), source in self.sources.items():
            tensor = whole(self.tensors[source])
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
    lora: LoraTargets
    spec: ModelSpec | None = None  # Of a native model.
    fixed: str | None = None  # As in `SpecWeights`.
    takes_adapters: bool = True  # False if merging one would round it away, unasked.

    def places(self) -> list[Place]:
        """All that the model has."""
        return [place for name in self.shapes for place in self._stacks.get(name, [Place(name)])]

    def check_replaceable(self) -> None:
        if self.fixed:
            raise ValueError(
                f"load_weights cannot replace the weights of {self.fixed}: make the LLM from a "
                "checkpoint in FP8, or in 16 or 32 bits, perhaps with quantization. "
                "A LoRA needs only load_lora"
            )

    def check(self, weights: Any) -> WeightUpdate:
        """A model must have every tensor; named tensors may be any of them."""
        if not (isinstance(weights, WeightParts) and weights.adapter and not weights.tensors):
            self.check_replaceable()
        if isinstance(weights, WeightParts):
            return self._check_parts(weights, weights.tensors, {})
        if not (isinstance(weights, nn.Module) or hasattr(weights, "for_spec")):
            tensors = self._gathered(weights)
            return self._match(tensors, tensors, {})
        from kvfork.loading.weights.live import LiveModel

        live = weights if isinstance(weights, LiveModel) else LiveModel(weights)
        if live.merges and not self.takes_adapters:
            raise ValueError(
                "this PEFT adapter must be merged, and this LLM's 16-bit weights would round its "
                "small updates away: make it from the PEFT model, or with dtype='float32'. Naming "
                "a 16-bit dtype accepts the rounding"
            )
        parts = WeightParts(live, live.adapter, True, live.config)
        update = self._check_parts(parts, live.stored, live.ties())
        return replace(update, live=live, alters_base=live.alters_base)

    def _check_parts(
        self, parts: WeightParts, stored: Mapping[str, Tensor], ties: Mapping[str, str]
    ) -> WeightUpdate:
        if parts.config is not None and (difference := self._difference(parts.config)):
            raise ValueError(f"the model has {difference}")
        update, adapter = self._match(parts.tensors, stored, ties), parts.adapter
        if parts.whole:
            written, adapter = set(update.places()), adapter or {}
            if missing := next((one for one in self.places() if one not in written), None):
                raise ValueError(f"the model has no tensor {missing.name}")
        if adapter is None and not update.sources:
            raise ValueError("weights is empty")
        if adapter is None:
            return update
        return replace(update, adapter=self.lora.check(adapter))

    def _difference(self, config: PreTrainedConfig) -> str | None:
        """A spec has all that a native model computes, so beside an equal one no setting counts."""
        difference = Settings.of(config).difference(self.settings)
        if difference and self.spec and (theirs := spec_of_loaded(config)):
            return None if _arithmetic(theirs) == _arithmetic(self.spec) else difference
        return difference

    def _gathered(self, weights: Any) -> dict[str, Tensor]:
        """A source that makes its tensors as they are asked for may reuse one buffer for all."""
        held = type(weights) in (dict, OrderedDict, list, tuple)
        tensors, empty = {}, True
        for name, tensor in named_pairs(weights, "a model, a folder"):
            empty = False
            if self._place(name, tensor):
                # On the host, since a trainer leaves little room on its device.
                tensors[name] = tensor if held else whole(tensor).to("cpu", copy=True)
        if empty:  # Most likely an iterator that was used before.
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

    def _match(
        self, tensors: Mapping[str, Tensor], stored: Mapping[str, Tensor], ties: Mapping[str, str]
    ) -> WeightUpdate:
        """`stored` has their shapes at no cost, and `ties` says which are known to be equal."""
        sources: dict[Place, str] = {}
        for name, tensor in stored.items():
            if place := self._place(name, tensor):
                other = sources.setdefault(place, name)
                if (
                    other != name
                    and ties.get(name) != other
                    and not equal(tensors[other], tensors[name])
                ):
                    raise ValueError(f"{name} and {other} differ, but are one tensor in this LLM")
        for place, name in sources.items():
            if place.expert is not None and (stack := sources.get(Place(place.name))):
                raise ValueError(f"{name} is a part of {stack}: give one or the other")
        return WeightUpdate(tensors, sources, self._stacks)

    @cached_property
    def _stacks(self) -> dict[str, list[Place]]:
        return {
            name: [Place(name, e, m) for e in range(self.shapes[name][0]) for m in range(joined)]
            for name, joined in self.names.stacks.items()
        }


def _arithmetic(spec: ModelSpec) -> ModelSpec:
    """Without what its tensors are called and kept in, or its head, which those show."""
    bare = replace(spec, context=0, head=None, tied=False, classifier=(), unused=())
    return map_weights(bare, lambda weight: replace(weight, name="", format=None, order=None))
