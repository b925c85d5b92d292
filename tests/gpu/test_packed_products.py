"""Products of packed matrices, against float64 on the dequantised weights."""

from dataclasses import replace

import pytest
import torch
from packed_matrices import random_fields

from kvfork.backends.torch.lora import AdaptedRows, AdapterStore
from kvfork.backends.torch.packed import Joined, Packed
from kvfork.backends.torch.weights import Linear
from kvfork.backends.triton import packed_layouts, packed_tuning, products, tuning
from kvfork.backends.triton.launching import Chip
from kvfork.backends.triton.packed_layouts import narrowed, parts_of
from kvfork.backends.triton.products import Lists, Shape, Tile
from kvfork.models.formats import GGUF_FORMATS, OWN_FORMATS, format_of
from kvfork.models.lora import Factors
from kvfork.models.packing.fields import table_of
from kvfork.models.spec import Activation

pytestmark = pytest.mark.usefixtures("poisoned_memory")

SILU, FP8, GPTQ = Activation("silu"), "FP8-0-float32", "U4-128-float16-zeros"
NARROW, WIDE = Tile(16, 64, 256, 4, 2, spread=True), Tile(32, 128, 128, 8, 2)
# With inputs that leave rows unaligned, and the last span and the last tile partial.
FORMATS = {
    **{name: 256 if form.block[0] == 256 else 288 for name, form in GGUF_FORMATS.items()},
    **dict.fromkeys(OWN_FORMATS, 288), "NVFP4": 272, GPTQ: 328, "U4-32-bfloat16": 75,
    "U4-0-float32-zeros": 264, "U8-64-float16-zeros": 131, "U8-0-bfloat16": 260,
    "FP8W-128-bfloat16": 272, "FP8W-48-float32": 280, "FP8-7-float16": 150,
}  # fmt: skip


@pytest.fixture
def matrix(device):
    torch.manual_seed(0)

    def make(name, *shape, dtype=torch.bfloat16, ordered=False):
        *rows, inputs = shape
        if name is None:
            return (torch.randn(shape) / 3).to(device, dtype)
        form, seed = format_of(name), int(torch.randint(1000, ()))
        fields = random_fields(name, torch.Size(rows).numel(), inputs, seed)
        fields = {
            key: one.unflatten(0, rows).contiguous().to(device) for key, one in fields.items()
        }
        order = torch.rand(*rows[:-1], inputs).argsort().float().to(device) if ordered else None
        table = table_of(form)
        return Packed(
            form, fields, inputs, dtype, table if table is None else table.to(device), order
        )

    return make


@pytest.fixture
def short_stretches(monkeypatch):
    monkeypatch.setattr(packed_layouts, "SHORTEST_STRETCH", 64)


def dense(weight):
    """In float64, with the inputs in the order of x's."""
    if isinstance(weight, Joined):
        return torch.cat(list(map(dense, weight.parts)), -2)
    if not isinstance(weight, Packed):
        return weight.double()
    values = weight.floats().double()
    if weight.order is None:
        return values
    return values.gather(-1, weight.order.argsort()[..., None, :].expand_as(values))


def exactly(x, weights, bias=None, gated=False):
    out = (x.double()[:, None] * weights).sum(-1) + (0 if bias is None else bias)
    if not gated:
        return out
    gate, up = out.chunk(2, -1)
    return gate * gate.sigmoid() * up


def error(found, exact):
    return ((found - exact).norm() / exact.norm()).item()


@pytest.mark.usefixtures("short_stretches")
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_has_its_weights_and_equal_bits(matrix, name):
    """The logits are in float32, where any other order shows."""
    weight, x = matrix(name, 21, FORMATS[name]), matrix(None, 5, FORMATS[name])
    linear = Linear(weight, None, logits=True)
    found = products.multiply(x, linear, Shape.of(linear).plain)
    assert error(found, exactly(x, weight.floats().bfloat16().double())) < 1e-5
    narrow = narrowed(NARROW, parts_of(weight), weight.inputs)
    assert torch.equal(products.multiply(x[3:], linear, narrow), found[3:])


@pytest.mark.parametrize("name", ["int5", "Q3_K", "MXFP4", "IQ4_XS", "IQ3_S", "FP8W-0-float32"])
def test_float32_has_each_weight_exactly(matrix, device, name):
    weight = matrix(name, 9, 256, dtype=torch.float32)
    linear, some = Linear(weight, None), torch.eye(256, device=device)[3::17]
    found = products.multiply(some, linear, Shape.of(linear).plain)
    assert torch.equal(found, weight.floats().T[3::17])


@pytest.mark.usefixtures("short_stretches")
@pytest.mark.parametrize(("name", "limit"), [("int4", 2**-7), (FP8, 0.07)])
def test_every_tile_gives_a_row_the_same_bits(matrix, device, name, limit):
    x, bias = matrix(None, 19, 528) / 64, matrix(None, 72)
    linear = Linear(matrix(name, 72, 528), bias, SILU, logits=True)
    shape, chip = Shape.of(linear), Chip.of(device)
    expected = products.multiply(x, linear, shape.plain)
    assert error(expected, exactly(x, dense(linear.weight), bias, True)) < limit
    for tile in {one for rows in shape.row_counts for one in tuning.candidates(shape, rows, chip)}:
        assert torch.equal(products.multiply(x[7:], linear, tile), expected[7:]), tile


@pytest.mark.parametrize("name", [FP8, "FP8-128-bfloat16", "FP8-256-float32"])
def test_only_the_activations_are_rounded_to_fp8_and_row_by_row(matrix, device, name):
    if Chip.of(device).capability < 89:
        pytest.skip("no FP8 tensor cores")
    linear, x = Linear(matrix(name, 21, 368), None, logits=True), matrix(None, 5, 368)
    x[0], x[1], x[2, 7] = 0, x[1] * 1e-9, torch.nan
    found = products.multiply(x, linear, WIDE)
    assert not found[0].any()
    assert found[2].isnan().all()
    for row in 1, 3, 4:
        scale = x[row].float().abs().max() / 448
        rounded = (x[None, row].float() / scale).to(torch.float8_e4m3fn).float() * scale
        assert error(found[row], exactly(rounded, dense(linear.weight))) < 2e-3
    assert torch.equal(products.multiply(x[3:], linear, NARROW), found[3:])


@pytest.mark.parametrize("name", ["FP8-128-float32", "FP8W-32-float16", GPTQ, "int5"])
def test_a_tile_past_a_rows_end_takes_nothing_from_the_next(matrix, name):
    weight = matrix(name, 2, 368)
    weight.fields["scales"][1] = torch.nan
    found = products.multiply(matrix(None, 1, 368), Linear(weight, None), NARROW)
    assert found.isnan().tolist() == [[False, True]]


def test_fp8_is_widened_where_there_are_no_tensor_cores_for_it(matrix, device, monkeypatch):
    chip = replace(Chip.of(device), capability=80)
    monkeypatch.setattr(Chip, "of", lambda _: chip)
    weight, x = (matrix(name, 9, 128, dtype=torch.float16) for name in (FP8, None))
    assert error(products.multiply(x, Linear(weight, None), WIDE), exactly(x, dense(weight))) < 1e-3


JOINED = {
    "one": ([("int4", 48, False)], True),
    "ordered": ([(GPTQ, 48, True)], False),
    "formats": ([("Q4_0", 70, False), ("Q5_1", 9, False)], False),
    "orders": ([(GPTQ, 24, True), (GPTQ, 24, True)], True),
    "floats": ([("int8", 40, False), (None, 3, False)], False),
    "fp8 and floats": ([(FP8, 40, False), (None, 3, False)], False),
}


def joined(matrix, case, *experts):
    parts, gated = JOINED[case]
    made = [
        matrix(name, *experts, outputs, 288, dtype=torch.float16, ordered=ordered)
        for name, outputs, ordered in parts
    ]
    weight = Joined(tuple(made)) if made[1:] else made[0]
    bias = matrix(None, *weight.shape[:-1], dtype=torch.float16)
    return Linear(weight, bias, SILU if gated else None), 0.04 if "fp8" in case else 1e-3


@pytest.mark.usefixtures("short_stretches")
@pytest.mark.parametrize("case", JOINED)
def test_parts_orders_and_loras(matrix, device, case):
    (linear, limit), store = joined(matrix, case), AdapterStore(torch.float16, device)
    outputs = linear.weight.shape[0]
    linear = replace(linear, lora=store.product({"it": outputs}, 288))
    # A picks inputs, so that A x is exact in bfloat16.
    a, b = torch.eye(288)[5::70], torch.randn(outputs, 5).bfloat16().float() * 8
    store.set(1, {"it": Factors(a, b)})
    x, slots = matrix(None, 4, 288).half() / 16, torch.tensor([1, -1, -1, 1], device=device).int()
    weights = dense(linear.weight) + (slots > 0)[:, None, None] * (b @ a).to(device)
    found = products.multiply(x, linear, WIDE, AdaptedRows(slots))
    assert error(found, exactly(x, weights, linear.bias, linear.activation)) < limit
    assert torch.equal(products.multiply(x[2:], linear, NARROW, AdaptedRows(slots[2:])), found[2:])


@pytest.mark.parametrize("case", JOINED)
def test_each_choice_meets_its_own_expert(matrix, device, case):
    """One expert has no row and one has two tiles of them. The last row is padding."""
    (linear, limit), x = joined(matrix, case, 3), matrix(None, 10, 288).half() / 16
    x[-1], experts = torch.nan, torch.tensor([2] * 7 + [0] + [2] * 10, device=device)
    choices = torch.full((3, 20), 1 << 30, dtype=torch.int32, device=device)
    choices[0, 0], choices[2, :17] = 7, (experts == 2).nonzero()[:, 0]
    lists = Lists(choices, torch.tensor([1, 0, 17], device=device).int(), 20)
    found = products.by_expert(x, linear, lists, WIDE)[:18]
    each = x.repeat_interleave(2, 0)
    weights, bias = dense(linear.weight)[experts], linear.bias[experts]
    assert error(found, exactly(each[:18], weights, bias, linear.activation)) < limit
    assert torch.equal(products.by_expert(each, linear, lists, Shape.of(linear).plain)[:18], found)


def test_more_rows_than_go_side_by_side(matrix):
    x, linear = matrix(None, 300, 32), Linear(matrix("Q8_0", 5, 32), None)
    found = products.multiply(x, linear, Tile(16, 64, 64, 4, 2))
    assert error(found, exactly(x, dense(linear.weight))) < 2**-8


@pytest.mark.parametrize("name", [*FORMATS, FP8])
def test_the_tuner_compares_tiles_on_weights_of_a_usual_size(device, name):
    random = torch.Generator(device).manual_seed(0)
    made = packed_tuning.random_packed(format_of(name), (8, 256), torch.float16, False, random)
    assert 0.02 < made.floats().std() < 0.2


def test_packed_shapes_are_tuned_once(matrix, device, monkeypatch, tmp_path):
    timed = []

    def milliseconds(action):
        timed.append(tile := action.args[-1])
        return tile.rows

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "milliseconds", milliseconds)
    monkeypatch.setattr(packed_tuning, "WIDENING_TILES", (NARROW,))
    monkeypatch.setattr(products, "MOST_ROWS", 16)
    monkeypatch.setattr(products, "MOST_EXPERT_ROWS", 16)
    linears = [joined(matrix, "floats")[0], joined(matrix, "orders", 2)[0]]
    for _ in range(2):
        tuned = tuning.tune(linears, Chip.of(device), device)
        assert [products.choose(tuned, one, 1).rows for one in linears] == [NARROW.rows] * 2
        assert len(timed) == 4
