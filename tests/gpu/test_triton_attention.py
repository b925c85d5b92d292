import pytest
import torch
from attention_cases import batch_of, check_random_tree, dense, shape_of

from kvfork.backends.base import AttentionParams
from kvfork.backends.triton.backend import TritonBackend

# The weights are rounded to the cache's dtype for the second product.
TOLERANCES = {torch.float32: 3e-5, torch.bfloat16: 3e-2, torch.float16: 3e-3}


class QuicklyPoisoned(TritonBackend):
    """The interpreter would take minutes to attend over a whole pool of NaNs."""

    def attend(self, layer, q, k, v, params):
        if not k.isnan().all():
            return super().attend(layer, q, k, v, params)
        self.cache.fill_(torch.nan)
        return q


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.usefixtures("short_spans")
def test_random_trees_match_dense_attention(device, seed):
    dtype = list(TOLERANCES)[seed % 3]
    check_random_tree(lambda s: QuicklyPoisoned(s, device), seed, dtype, TOLERANCES[dtype], root=60)


@pytest.mark.parametrize(
    ("size", "dtype", "window", "softcap"),
    [
        (64, torch.float32, None, None),
        (128, torch.bfloat16, None, 2.0),
        (128, torch.float16, 300, None),
        (256, torch.bfloat16, 1, None),
        (256, torch.float16, 500, 30.0),
        (512, torch.float16, None, None),
    ],
)
def test_a_fork_after_several_spans_changes_no_bit(device, size, dtype, window, softcap):
    """Four samples decode and a fifth prefills, all after 1,104 shared tokens. Then a row alone."""
    torch.manual_seed(0)
    backend = TritonBackend(shape_of(1, 1, size, 80, 16, dtype), device)
    backend.cache.fill_(torch.nan)
    prefix = torch.randn(2, 1104, 1, size).to(dtype)
    for blocks, part in zip(backend.keys_values(0), prefix, strict=True):
        blocks[:69] = part.unflatten(0, (69, 16))
    counts, params = [1, 1, 3, 1, 1], AttentionParams(size**-0.5, window, softcap)
    chunks = [([*range(69), 69 + i], 1104, 1104 + n) for i, n in enumerate(counts)]
    rows = torch.randn(7, 6, size).to(dtype)

    def attend(chunks, rows):
        backend.prepare(batch_of(chunks, 16))
        return backend.attend(0, *rows.to(device).split([4, 1, 1], 1), params).cpu()

    found = attend(chunks, rows)
    expected = [
        dense(q, torch.cat([prefix[0], k]), torch.cat([prefix[1], v]), params)
        for q, k, v in (own.split([4, 1, 1], 1) for own in rows.split(counts))
    ]
    assert found.dtype == dtype
    torch.testing.assert_close(found.float(), torch.cat(expected), atol=TOLERANCES[dtype], rtol=0)
    assert torch.equal(attend([(chunks[2][0], 1106, 1107)], rows[4:5]), found[4:5])


@pytest.mark.usefixtures("short_spans")
def test_a_prompt_has_the_bits_of_decoding_where_spans_grow(device):
    torch.manual_seed(0)
    backend = TritonBackend(shape_of(1, 1, 16, 80, 16, torch.float32), device)
    backend.cache.normal_()
    rows, found = torch.randn(1200, 6, 16).to(device), []
    for start in 1100, 1199:
        backend.prepare(batch_of([(range(75), start, 1200)], 16))
        found.append(backend.attend(0, *rows[start:].split([4, 1, 1], 1), AttentionParams(0.25)))
    assert torch.equal(found[0][-1:], found[1])


def test_the_widest_head_is_named(device):
    with pytest.raises(ValueError, match="up to 512, not 513"):
        TritonBackend(shape_of(1, 1, 513, 1, 16, torch.float16), device)
