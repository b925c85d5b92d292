"""Bounds the work on one grammar's schemas, since a little logic can mean very many cases."""

MAX_STEPS = 400_000


class TooComplexError(ValueError):
    """It refuses the whole schema, where another `ValueError` may only rule out a branch."""


class Budget:
    def __init__(self) -> None:
        self._left = MAX_STEPS
        self.keyword = "properties"  # The latest to multiply the work, which a refusal names.

    def spend(self, steps: int = 1) -> None:
        self._left -= steps
        if self._left < 0:
            raise self.past(f"{MAX_STEPS:,} steps")

    def past(self, limit: str) -> TooComplexError:
        return TooComplexError(f"{unenforced(self.keyword)} within the limit of {limit}")


def unenforced(keyword: str) -> str:
    return f'the schema\'s "{keyword}" cannot be enforced'
