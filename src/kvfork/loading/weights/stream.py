"""From a checkpoint's tensors, however they were saved, to the pieces of a spec's."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from kvfork.loading.weights.base import SpecWeights
from kvfork.loading.weights.checks import check_tensor, equal
from kvfork.loading.weights.mapped import MappedTensors
from kvfork.loading.weights.mxfp4 import Mxfp4
from kvfork.loading.weights.names import Names
from kvfork.models.pieces import Piece
from kvfork.models.spec import ModelSpec, Shape, Weight, map_weights

# A stored name, two of them, or for each expert the stored names of its matrices.
_Source = str | Mxfp4 | list[list[str]]


def stream(spec: ModelSpec, names: Names, tensors: MappedTensors) -> SpecWeights:
    """Every name and shape is checked before it returns."""
    found, extra = names.match(tensors)
    embedding, head = spec.embedding.weight, spec.head.weight
    if spec.tied and head.name in found:
        # As in transformers: either may stand for both, and a head that differs is not tied.
        pair = found.setdefault(embedding.name, found[head.name]), found[head.name]
        for name in pair:
            check_tensor(name, tensors[name], head.stored)
        spec = replace(spec, tied=_same(tensors, *pair))
    sources = {
        name: _locate(name, shape, names, found, tensors) for name, shape in spec.shapes().items()
    }
    if extra:
        logging.getLogger("kvfork").warning(
            "The checkpoint has %d tensors that its config does not, such as %s. They are left "
            "out, as in transformers.", len(extra), min(extra),
        )  # fmt: skip
    # A layer's matrix, since some checkpoints keep norms and embeddings wider.
    dtype = tensors[found[spec.layers[0].mixer.output.weight.name]].dtype
    packed = {name for name, source in sources.items() if isinstance(source, Mxfp4)}

    def with_format(weight: Weight) -> Weight:
        return replace(weight, format="MXFP4") if weight.name in packed else weight

    spec, fixed = (map_weights(spec, with_format), "a model in MXFP4") if packed else (spec, None)
    return SpecWeights(spec, _pieces(spec, sources, tensors), dtype, fixed)


def _locate(
    name: str, shape: Shape, names: Names, found: Mapping[str, str], tensors: MappedTensors
) -> _Source:
    def checked(name: str, shape: Shape) -> str:
        if name not in found:
            raise ValueError(f"the checkpoint has no tensor {name}")
        check_tensor(found[name], tensors[found[name]], shape)
        return found[name]

    if name not in found and any(part in found for part in Mxfp4.names(name)):
        return Mxfp4.checked(name, shape, found, tensors)
    experts = names.experts(name)
    if name in found or not any(part in found for one in experts for part in one):
        return checked(name, shape)
    return [[checked(part, (shape[1] // len(one), shape[2])) for part in one] for one in experts]


def _pieces(
    spec: ModelSpec, sources: Mapping[str, _Source], tensors: MappedTensors
) -> Iterator[Piece]:
    for name, source in sources.items():
        if isinstance(source, Mxfp4):
            yield from source.pieces(name, tensors)
        elif not isinstance(source, str):
            for index, parts in enumerate(source):
                yield Piece(name, torch.cat([tensors.read(part) for part in parts])[None], index)
        elif spec.weights[name][0].matrix:
            for first, count in tensors.cuts(source):
                yield Piece(name, tensors.read(source, first, count), first)
        else:
            yield Piece(name, tensors.read(source).clone())  # Or a backend might keep the mapping.


def _same(tensors: MappedTensors, one: str, other: str) -> bool:
    cuts = () if one == other else tensors.cuts(one)
    return all(equal(tensors.read(one, *cut), tensors.read(other, *cut)) for cut in cuts)
