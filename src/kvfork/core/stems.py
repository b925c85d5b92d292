"""How relatives share tokens that had no cache when they forked, or that lost it since."""

from kvfork.core.sequence import Sequence, Stem
from kvfork.core.tables import Tables


class Stems:
    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self.holding: dict[Stem, None] = {}  # Stems that may have blocks, oldest first.

    def branch_out(self, parent: Sequence, children: list[Sequence], tokens: int) -> None:
        """Record that a parent and its children have their first `tokens` in common."""
        if not parent.lineage or parent.lineage[-1][1] < tokens:
            parent.lineage += ((Stem(), tokens),)
        for child in children:
            child.lineage = parent.lineage
        for sequence in (parent, *children):
            self.claim(sequence)

    def claim(self, sequence: Sequence, multiple: int = 1) -> None:
        """Make it an heir of each stem that it lacks, rounded down to a `multiple` of tokens."""
        for stem, tokens in reversed(sequence.lineage):
            tokens -= tokens % multiple
            if tokens <= sequence.computed:
                break
            if stem not in sequence.claims:
                sequence.claims[stem] = tokens
                stem.heirs += 1

    def inherit(self, sequence: Sequence) -> None:
        """Take the longest cache that a relative has left, if it beats the sequence's own."""
        best = max(sequence.claims, key=lambda stem: min(stem.computed, sequence.claims[stem]))
        tokens = min(best.computed, sequence.claims[best], sequence.reusable)
        if tokens > sequence.computed:
            self._tables.fork(best, sequence, tokens)
        self.settle(sequence)

    def settle(self, sequence: Sequence) -> None:
        """End the claims that the sequence has computed, leaving the blocks for other heirs."""
        for stem, tokens in list(sequence.claims.items()):
            if tokens <= sequence.computed:
                self._renounce(sequence, stem)
                if stem.heirs and tokens > stem.computed:
                    self._tables.fork(sequence, stem, tokens)
                    self.holding[stem] = None

    def shorten(self, sequence: Sequence, tokens: int) -> None:
        """The sequence has at most `tokens` in common with its relatives from now on."""
        lineage = sequence.lineage if tokens else ()
        whole = tuple(fork for fork in lineage if fork[1] < tokens)
        # Whoever shares a later stem shares the first one that is cut, so that one is enough.
        sequence.lineage = whole + tuple((stem, tokens) for stem, _ in lineage[len(whole) :][:1])
        for stem, claimed in list(sequence.claims.items()):
            if min(claimed, tokens) > sequence.computed:
                sequence.claims[stem] = min(claimed, tokens)
            else:
                self._renounce(sequence, stem)

    def _renounce(self, sequence: Sequence, stem: Stem) -> None:
        del sequence.claims[stem]
        stem.heirs -= 1
        if not stem.heirs and stem in self.holding:
            self._tables.truncate(stem, 0)
            del self.holding[stem]
