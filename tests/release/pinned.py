"""What each release gave, and the sense in which a later result must equal it."""

import json
from pathlib import Path

import pytest

DATA = Path(__file__).with_name("data")
RELEASES = ("d6d826a", "f0aa05d")  # Each has a folder in DATA.
TOLERANCE = 1e-4  # Of a logprob: instruction sets round differently.


def pinned(release, name):
    return json.loads((DATA / release / f"{name}.json").read_text())


def each_pinned(name, releases=RELEASES):
    """Parametrises a test with each entry's `name`, and its `old` value."""
    entries = {
        f"{one} {key}": (key, old) for one in releases for key, old in pinned(one, name).items()
    }
    return pytest.mark.parametrize(("name", "old"), entries.values(), ids=entries)


def assert_keeps(new, old, tolerance=TOLERANCE, where="result"):
    """`new`, as JSON, has all that `old` has. Its objects may have gained keys, or a message."""
    if isinstance(old, dict):
        new = json.loads(json.dumps(new))
        for key, value in old.items():
            assert key in new, f"{where} has lost {key!r}"
            if (key, value) != ("message", None):
                assert_keeps(new[key], value, tolerance, f"{where}[{key!r}]")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_keeps(*pair, tolerance, f"{where}[{index}]")
    elif isinstance(old, float):
        assert new == pytest.approx(old, abs=tolerance, rel=0), where
    else:
        assert new == old, where
