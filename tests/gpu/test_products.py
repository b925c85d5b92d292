"""Products and experts against PyTorch in float64, and the choice of their tiles."""

import json
from types import SimpleNamespace

import pytest
import torch

from kvfork.backends.torch import operators
from kvfork.backends.torch.parts import ExpertWeights
from kvfork.backends.torch.weights import Linear
from kvfork.backends.triton import products, tuning
from kvfork.backends.triton.launching import Chip
from kvfork.backends.triton.operators import TritonOperators
from kvfork.backends.triton.products import PLAIN, Shape, Tile
from kvfork.models.spec import Activation

SILU = Activation("silu")


@pytest.fixture
def normal(device):
    torch.manual_seed(0)
    return lambda *shape: (torch.randn(shape) / 3).to(device, torch.bfloat16)


def exactly(x, weight, bias, gated):
    out = (x.double()[..., None, :] * weight.double()).sum(-1) + bias
    gate, up = out.chunk(2, -1)
    return gate * gate.sigmoid() * up if gated else out


@pytest.mark.parametrize("activation", [None, SILU])
def test_every_tile_gives_a_row_the_same_bits(normal, device, activation):
    """The sizes are no multiples of any tile's."""
    x, linear = normal(19, 264), Linear(normal(72, 264), normal(72), activation)
    expected = products.multiply(x, linear, PLAIN)
    exact = exactly(x, linear.weight, linear.bias, activation)
    torch.testing.assert_close(expected.double(), exact, atol=1e-3, rtol=2**-8)
    shape, chip = Shape.of(linear), Chip.of(device)
    for tile in {one for rows in shape.row_counts for one in tuning.candidates(shape, rows, chip)}:
        assert torch.equal(products.multiply(x[2:], linear, tile), expected[2:]), tile


def test_more_rows_than_go_side_by_side(normal):
    x, linear = normal(300, 24), Linear(normal(5, 24), None, logits=True)
    found = products.multiply(x, linear, Tile(16, 16, 32, 4, 2))
    torch.testing.assert_close(found, x.float() @ linear.weight.float().T)


@pytest.mark.parametrize("rows", [3, 150])
@pytest.mark.parametrize("backend", ["torch", "grouped", "triton"])
def test_each_row_meets_its_own_experts(normal, device, monkeypatch, backend, rows):
    """One expert gets no row, and one gets several tiles of them."""
    if backend == "grouped":
        monkeypatch.setattr(operators, "_has_grouped_product", lambda weight: True)
    x, logits = normal(rows, 88), torch.randn(rows, 5).to(device)
    logits[:, 1], logits[:, 3] = -9, 2
    gate_up, down = (
        Linear(normal(5, 48, 88), normal(5, 48), SILU),
        Linear(normal(5, 88, 24), normal(5, 88)),
    )
    spec = SimpleNamespace(count=5, chosen=2, renormalise=False, activation=SILU, sigmoid=None)
    own = TritonOperators(x.dtype) if backend == "triton" else operators.Operators()
    positions = torch.arange(rows, dtype=torch.int32, device=device)
    found = own.experts(
        x, logits, ExpertWeights(spec, gate_up, down, None, None, None), None, positions
    )
    shares, chosen = logits.softmax(1).topk(2)
    inner = exactly(x[:, None], gate_up.weight[chosen], gate_up.bias[chosen], True)
    results = exactly(inner, down.weight[chosen], down.bias[chosen], False)
    torch.testing.assert_close(
        found.double(), (results * shares[..., None]).sum(1), atol=0.03, rtol=0.02
    )


@pytest.fixture
def tune(normal, device, monkeypatch, tmp_path):
    """Of three tiles, the quickest changes a bit and the next does not compile."""
    wrong, broken, right = (Tile(16, 64, inputs, 4, 2) for inputs in (32, 64, 128))
    launched = []

    def spoil(launch):
        def spoilt(*arguments):
            launched.append(tile := arguments[-1])
            if tile == broken:
                raise RuntimeError("PassManager::run failed")
            return launch(*arguments) * (1.01 if tile == wrong else 1)

        return spoilt

    def milliseconds(action):
        return [wrong, broken, right, PLAIN].index(action.args[-1])

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "TILES", (wrong, broken, right))
    monkeypatch.setattr(tuning, "milliseconds", milliseconds)
    monkeypatch.setattr(products, "MOST_ROWS", 128)
    monkeypatch.setattr(products, "MOST_EXPERT_ROWS", 16)
    for name in "multiply", "by_expert":
        monkeypatch.setattr(products, name, spoil(getattr(products, name)))
    dense, experts = Linear(normal(16, 32), None), Linear(normal(2, 32, 32), normal(2, 32), SILU)

    def run():
        """Whether it launched anything."""
        launched.clear()
        state = torch.get_rng_state()
        tuned = tuning.tune([dense, experts, dense], Chip.of(device), device)
        chosen = [products.choose(tuned, dense, rows) for rows in (1, 64, 65, 9999)]
        assert chosen == [right, right, PLAIN, PLAIN]
        assert products.choose(tuned, experts, 3) == right
        assert torch.equal(torch.get_rng_state(), state)
        return bool(launched)

    return run


def test_the_fastest_tile_with_equal_bits_is_found_once(tune):
    assert tune()
    assert not tune()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:20],
        lambda text: "[]",
        lambda text: json.dumps(json.loads(text) | {"version": 2}),
        lambda text: text.replace("128", "96"),
    ],
)
def test_stored_tiles_that_cannot_be_trusted_are_found_again(tune, tmp_path, damage):
    tune()
    for path in tmp_path.glob(f"*/{tuning.FILE}"):
        path.write_text(damage(path.read_text()))
    assert tune()
    assert not tune()


def test_a_lack_of_memory_is_not_remembered(tune, normal, device, monkeypatch, caplog, tmp_path):
    def no_memory(_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(tuning, "milliseconds", no_memory)
        assert not any(
            tuning.tune([Linear(normal(16, 32), None)], Chip.of(device), device).values()
        )
    assert "no memory left" in caplog.text
    assert not list(tmp_path.glob(f"*/{tuning.FILE}"))


def test_tuning_shows_a_bar_on_a_terminal(tune, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    tune()
    assert "Tuning for" in capsys.readouterr().err
