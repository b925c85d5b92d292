"""What release 0.1.0 gave, and the sense in which a later result must equal it."""

import json
from pathlib import Path

import pytest

DATA = Path(__file__).with_name("data")
TOLERANCE = 1e-4  # Of a logprob: instruction sets round differently.


def pinned(name):
    return json.loads((DATA / f"{name}.json").read_text())


def assert_keeps(new, old, tolerance=TOLERANCE, where="result"):
    """`new`, as JSON, has all that `old` has. Its objects may have gained keys."""
    if isinstance(old, dict):
        new = json.loads(json.dumps(new))
        for key, value in old.items():
            assert key in new, f"{where} has lost {key!r}"
            assert_keeps(new[key], value, tolerance, f"{where}[{key!r}]")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_keeps(*pair, tolerance, f"{where}[{index}]")
    elif isinstance(old, float):
        assert new == pytest.approx(old, abs=tolerance, rel=0), where
    else:
        assert new == old, where
