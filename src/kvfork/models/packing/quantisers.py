"""From floats to fields, on the device that has them. No row bears on another."""

import torch
from torch import Tensor
from torch.nn import functional

from kvfork.models.formats import GROUP, SLICE, Format
from kvfork.models.packing.fields import Fields, dtype_of, packed_fields

LARGEST_FP8 = 448
_SMALLEST = 1e-30  # The reciprocal of anything smaller could overflow.
_CLIPS = (-0.15, 0.15, 0.45)  # In steps, at either end of a group's range.


def quantise(rows: Tensor, form: Format) -> Fields:
    """For kvfork's own formats, and FP8. A value that is not finite makes its scale NaN."""
    inputs = rows.shape[1]
    values = functional.pad(rows.float(), (0, -inputs % (form.scales.span or inputs)))
    spans = values.unflatten(1, (-1, form.scales.span or inputs))
    numbers = _nested(spans, form) if form.offsets else _symmetric(spans, form)
    counts = {name: form.fields[name].count(inputs) for name in numbers}
    return packed_fields(form, **{k: v.flatten(1)[:, : counts[k]] for k, v in numbers.items()})


def _stored(scales: Tensor, form: Format) -> tuple[Tensor, Tensor]:
    """As the format keeps them, and what values are to be divided by."""
    stored = (scales + (scales - scales)).to(dtype_of(form.scales))
    return stored, stored.float().clamp(min=_SMALLEST)


def _symmetric(spans: Tensor, form: Format) -> Fields:
    largest = LARGEST_FP8 if form.codes.kind == "fp8" else 127
    scales, unit = _stored(spans.abs().amax(-1, keepdim=True) / largest, form)
    codes = (spans / unit).nan_to_num_().clamp_(-largest, largest)
    if form.codes.kind == "fp8":
        return {"codes": codes.to(torch.float8_e4m3fn).view(torch.uint8), "scales": scales}
    return {"codes": codes.round_().add_(form.zero).byte(), "scales": scales}


def _nested(slices: Tensor, form: Format) -> Fields:
    """Code c of a group stands for c * step - depth."""
    top = 31 if form.high else 15
    # The search sees values of about 1, whose squares are safe.
    size = slices.abs().amax(-1)[..., None, None].clamp(min=_SMALLEST)
    groups = slices.unflatten(2, (SLICE // GROUP, GROUP))
    step, depth = (one * size for one in _levels(groups / size, top))
    (scales, step_unit), (offsets, depth_unit) = (
        _stored(one.amax(2, keepdim=True) / 255, form) for one in (step, depth)
    )
    multipliers, minimums = _codes(step, step_unit, 255), _codes(depth, depth_unit, 255)
    codes = _codes(groups + minimums * depth_unit, multipliers * step_unit, top)
    return {
        "codes": codes.byte(), "scales": scales, "offsets": -offsets,
        "multipliers": multipliers.byte(), "minimums": minimums.byte(),
    }  # fmt: skip


def _codes(values: Tensor, step: Tensor, top: int) -> Tensor:
    return (values / step.clamp(min=_SMALLEST)).nan_to_num_().round_().clamp_(0, top)


def _levels(groups: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Of a few ranges, each refitted by least squares, the one with the least error."""
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True)
    whole, mean = (high - low) / top, groups.mean(-1, keepdim=True)
    centred, best = groups - mean, (whole, -low)
    most = torch.zeros_like(whole)  # Of the variance that the levels explain.
    for clip in _CLIPS:
        codes = _codes(groups - (low + whole * clip), whole * (1 - 2 * clip / top), top)
        middle = codes.mean(-1, keepdim=True)
        together = (codes.sub_(middle) * centred).sum(-1, keepdim=True)
        step = together / codes.square_().sum(-1, keepdim=True)
        depth = step * middle - mean
        better = (step * together > most) & (depth >= 0)
        most = torch.where(better, step * together, most)
        best = torch.where(better, step, best[0]), torch.where(better, depth, best[1])
    return best
