"""Which weights and which experts made a choice's tokens, in vLLM's forms."""

import base64
import io
from collections.abc import Iterable
from itertools import groupby

import numpy as np


def spans(versions: Iterable[int]) -> list[dict[str, object]]:
    found: list[dict[str, object]] = []
    end = 0
    for version, run in groupby(versions):
        start, end = end, end + sum(1 for _ in run)
        found.append({"version": str(version), "start": start, "end": end})
    return found


def as_npy(experts: list[list[list[int]]] | None) -> str | None:
    """A `.npy` file in base 64. With no row, there is no shape to give it."""
    if not experts:
        return None
    array, file = np.array(experts, np.int32), io.BytesIO()
    np.save(file, array.astype(np.min_scalar_type(array.max())), allow_pickle=False)
    return base64.b64encode(file.getbuffer()).decode()
