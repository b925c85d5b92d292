"""From a checkpoint's tensors, however they were saved, to the pieces of a spec's."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from kvfork.loading.quantised.matrices import QuantisedMatrices
from kvfork.loading.quantised.module import StoredMatrix
from kvfork.loading.weights.base import SpecWeights
from kvfork.loading.weights.checks import check_tensor, equal
from kvfork.loading.weights.mapped import MappedTensors
from kvfork.loading.weights.mxfp4 import Mxfp4
from kvfork.loading.weights.names import Names
from kvfork.models.packing.rows import takes_floats
from kvfork.models.pieces import Piece
from kvfork.models.quantization import stored_formats
from kvfork.models.schemes import Quantisation
from kvfork.models.spec import ModelSpec, Shape, Weight, map_weights, weights_in

_Matrix = str | StoredMatrix  # A stored name, if it is in floats.
# Or gpt-oss's pair of tensors, or for each expert its matrices.
_Source = _Matrix | Mxfp4 | list[list[_Matrix]]


def stream(
    spec: ModelSpec, names: Names, tensors: MappedTensors, quantisation: Quantisation | None
) -> SpecWeights:
    """Every name and shape is checked before it returns."""
    quantised = QuantisedMatrices(names, tensors, quantisation)
    found, extra = names.match(quantised.names)
    embedding, head = spec.embedding.weight, spec.head.weight if spec.head else None
    if head and spec.tied and head.name in found:
        # As in transformers: either may stand for both, and a head that differs is not tied.
        pair = found.setdefault(embedding.name, found[head.name]), found[head.name]
        floats = [name for name in pair if name not in quantised]
        for name in floats:
            check_tensor(name, tensors[name], head.stored)
        spec = replace(
            spec, tied=pair[0] == pair[1] or (len(floats) == 2 and _same(tensors, *pair))
        )
    sources = {
        name: _locate(parts[0], names, found, tensors, quantised)
        for name, parts in spec.weights.items()
    }
    if extra := quantised.unexplained(extra):
        logging.getLogger("kvfork").warning(
            "The checkpoint has %d tensors that its config does not, such as %s. They are left "
            "out, as in transformers.", len(extra), min(extra),
        )  # fmt: skip
    # A layer's matrix if it can be, since some checkpoints keep norms and embeddings wider.
    telling = (sources[one.name] for one in (spec.layers[0].mixer.output.weight, embedding))
    dtype = next((tensors[one].dtype for one in telling if isinstance(one, str)), torch.bfloat16)
    orders: dict[bytes, tuple[Weight, Tensor]] = {}
    spec = map_weights(spec, lambda weight: _as_stored(weight, sources.get(weight.name), orders))
    if spec.head and spec.tied:
        own = replace(spec.embedding.weight, name=spec.head.weight.name)
        spec = replace(spec, head=replace(spec.head, weight=own))
    if spec.embedding.weight.order:
        raise ValueError(f"{embedding.name} has its columns reordered, which is not supported")
    formats = {weight.format for weight in weights_in(spec) if weight.format}
    replaceable = not orders and all(map(takes_floats, formats))
    fixed = None if replaceable else f"a model in {stored_formats(spec)}"
    return SpecWeights(spec, _pieces(spec, sources, list(orders.values()), tensors), dtype, fixed)


def _locate(
    weight: Weight,
    names: Names,
    found: Mapping[str, str],
    tensors: MappedTensors,
    quantised: QuantisedMatrices,
) -> _Source:
    def checked(name: str, shape: Shape) -> _Matrix:
        if name not in found:
            raise ValueError(f"the checkpoint has no tensor {name}")
        if found[name] not in quantised:
            check_tensor(found[name], tensors[found[name]], shape)
            return found[name]
        if len(shape) != 2 or not weight.matrix:
            raise ValueError(f"{found[name]} is quantised, and must be in floats")
        return quantised.matrix(found[name], shape)

    name, shape = weight.name, weight.stored
    if name not in found and any(part in found for part in Mxfp4.names(name)):
        return Mxfp4.checked(name, shape, found, tensors)
    if (experts := names.experts(name)) and found.get(name, "") in quantised:
        return [[quantised.matrix(found[name], shape, one)] for one in range(shape[0])]
    if name in found or not any(part in found for one in experts for part in one):
        return checked(name, shape)
    return [[checked(part, (shape[1] // len(one), shape[2])) for part in one] for one in experts]


def _as_stored(
    weight: Weight, source: _Source | None, orders: dict[bytes, tuple[Weight, Tensor]]
) -> Weight:
    """With its format. Equal orders become one, so that their matrices are one product."""
    if isinstance(source, Mxfp4):
        return replace(weight, format="MXFP4")
    own: Sequence[_Matrix | None] = (
        [source] if not isinstance(source, list) else _of(weight, source)
    )
    if not (packed := [one for one in own if isinstance(one, StoredMatrix)]):
        return weight
    for one in own:
        if not isinstance(one, StoredMatrix) or one.format != packed[0].format:
            name = one.name if isinstance(one, StoredMatrix) else one
            raise ValueError(f"{name} and {packed[0].name} differ in format: experts must not")
    if all(one.order is None for one in packed):
        return replace(weight, format=packed[0].format)
    in_turn = torch.arange(weight.shape[-1])
    inputs = torch.stack([in_turn if one.order is None else one.order for one in packed]).float()
    order = Weight(f"{packed[0].name}.order", (*weight.shape[:-2], weight.shape[-1]))
    key = repr(order.stored).encode() + inputs.numpy().tobytes()
    order, _ = orders.setdefault(key, (order, inputs.view(order.stored)))
    return replace(weight, format=packed[0].format, order=order)


def _of(weight: Weight, experts: list[list[_Matrix]]) -> list[_Matrix]:
    """The matrix of each expert that has the weight's outputs."""
    nth = weight.runs[0].start * len(experts[0]) // weight.stored[1] if weight.runs else 0
    return [matrices[nth] for matrices in experts]


def _pieces(
    spec: ModelSpec,
    sources: Mapping[str, _Source],
    orders: list[tuple[Weight, Tensor]],
    tensors: MappedTensors,
) -> Iterator[Piece]:
    for weight, inputs in orders:
        yield Piece(weight.name, inputs)
    for name, source in sources.items():
        if isinstance(source, Mxfp4):
            yield from source.pieces(name, tensors)
        elif isinstance(source, list):
            for expert, matrices in enumerate(source):
                for nth, one in enumerate(matrices):
                    rows = tensors.read(one) if isinstance(one, str) else torch.cat([*one.rows()])
                    outputs = range(nth * len(rows), (nth + 1) * len(rows))
                    yield Piece(name, rows[None], expert, outputs if matrices[1:] else None)
        elif isinstance(source, StoredMatrix):
            first = 0
            for rows in source.rows():
                yield Piece(name, rows, first)
                first += len(rows)
        elif spec.weights[name][0].matrix:
            for first, count in tensors.cuts(source):
                yield Piece(name, tensors.read(source, first, count), first)
        else:
            yield Piece(name, tensors.read(source).clone())  # Or a backend might keep the mapping.


def _same(tensors: MappedTensors, one: str, other: str) -> bool:
    return all(
        equal(tensors.read(one, *cut), tensors.read(other, *cut)) for cut in tensors.cuts(one)
    )
