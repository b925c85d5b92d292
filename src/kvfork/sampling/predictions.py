"""How much of a prediction samples have repeated. That depends on their tokens alone."""

from collections.abc import Iterable, Iterator, Sequence

_RUN = 3  # Tokens in a row. Any two texts have shorter runs in common.


def repeated(prediction: Sequence[int], samples: Iterable[Sequence[int]]) -> Iterator[int]:
    """For each sample, how many of the prediction's tokens appear in it."""
    size = min(_RUN, len(prediction))
    known = set(_runs(prediction, size))
    for tokens in samples:
        starts = [at for at, run in enumerate(_runs(tokens, size)) if run in known]
        yield min(len(prediction), len({at + more for at in starts for more in range(size)}))


def _runs(tokens: Sequence[int], size: int) -> Iterator[tuple[int, ...]]:
    return zip(*(tokens[at:] for at in range(size)), strict=False)
