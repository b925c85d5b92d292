"""Where each tree of branches lives, and what its worker has been told of their tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from kvfork.client.workers.branches import Branches
from kvfork.client.workers.link import Life
from kvfork.client.workers.worker import Worker
from kvfork.engine.job import Start
from kvfork.engine.sequence import TokenSequence
from kvfork.text.tokens import Tokens


@dataclass(eq=False, slots=True)
class _Tree:
    branches: "dict[TokenSequence, _Branch]" = field(default_factory=dict)  # The oldest first.
    life: Life | None = None

    @property
    def home(self) -> Life | None:
        """It has none until a job first needs it, nor once its worker has died."""
        return None if not self.life or self.life.lost else self.life

    def send(self, edit: Callable[[Branches], object]) -> None:
        if home := self.home:
            home.send(partial(Worker.edit, edit=edit))


@dataclass(eq=False, slots=True)
class _Branch:
    key: int
    tree: _Tree
    tokens: Tokens  # Those that its worker has under that key. The branch's own may be fewer.
    parent: TokenSequence | None = None


class Trees:
    """Here a branch's sequence has no cache, and only names it."""

    def __init__(self) -> None:
        self._branches: dict[TokenSequence, _Branch] = {}
        self._keys = count()

    def home(self, sequence: TokenSequence | None) -> Life | None:
        branch = self._branches.get(sequence) if sequence else None
        return branch.tree.home if branch else None

    def settle(self, sequence: TokenSequence | None, life: Life) -> None:
        """Give its tree, which has no home, to a worker. Relatives share there as they did."""
        if not sequence or sequence.released:
            return
        tree, previous = self._known(sequence).tree, None
        tree.life = life
        for branch in tree.branches.values():
            relatives = (branch.parent and tree.branches.get(branch.parent), previous)
            self._introduce(branch, [one for one in relatives if one], shares=True)
            previous = branch

    def keep(self, sequence: TokenSequence, start: Start, life: Life) -> None:
        """A new tree of one branch, which a job is to fill from `start`, if that is there too."""
        self.free(sequence)
        sequence.released = False
        parent = start.branch
        near = [self._branches[parent]] if parent and self.home(parent) is life else []
        self._introduce(self._add(sequence, _Tree(life=life), start.tokens), near, shares=False)

    def refer(self, start: Start, life: Life) -> tuple[int, int] | None:
        """The key and the length by which that worker finds it, if it has the branch."""
        if not start.branch or self.home(start.branch) is not life:
            return None
        self._write(branch := self._branches[start.branch], start.tokens)
        return branch.key, start.tokens.length

    def held(self, sequence: TokenSequence) -> Start:
        return Start(self._branches[sequence].tokens, sequence)

    def grow(self, start: Start) -> None:
        """A job has given the branch these tokens, in its worker too."""
        if start.branch and (branch := self._branches.get(start.branch)):
            self._write(branch, start.tokens, Branches.grow)

    def fork(self, parent: TokenSequence, children: list[TokenSequence]) -> None:
        tokens, source = children[0].base, None if parent.released else self._known(parent)
        tree = source.tree if source else _Tree()
        keys = [self._add(child, tree, tokens, parent).key for child in children]
        if source:
            self._write(source, tokens)
            fork = partial(Branches.fork, keys=keys, source=source.key, length=tokens.length)
            tree.send(partial(fork, shares=True))

    def rebase(self, sequence: TokenSequence, tokens: Tokens) -> None:
        if not sequence.released:
            self._write(branch := self._known(sequence), tokens)
            branch.tree.send(partial(Branches.rebase, key=branch.key, length=tokens.length))

    def free(self, sequence: TokenSequence) -> None:
        sequence.released = True
        if branch := self._branches.pop(sequence, None):
            del branch.tree.branches[sequence]
            branch.tree.send(partial(Branches.free, key=branch.key))

    def _known(self, sequence: TokenSequence) -> _Branch:
        """Nothing is told of a root when it is made."""
        return self._branches.get(sequence) or self._add(sequence, _Tree(), sequence.base)

    def _add(
        self,
        sequence: TokenSequence,
        tree: _Tree,
        tokens: Tokens,
        parent: TokenSequence | None = None,
    ) -> _Branch:
        branch = _Branch(next(self._keys), tree, tokens, parent)
        self._branches[sequence] = tree.branches[sequence] = branch
        return branch

    def _introduce(self, branch: _Branch, relatives: list[_Branch], *, shares: bool) -> None:
        tokens, send = branch.tokens, branch.tree.send
        length, source = max(
            ((one.tokens.common(tokens), one.key) for one in relatives), default=(0, 0)
        )
        if length:
            fork = partial(Branches.fork, keys=[branch.key], source=source, length=length)
            send(partial(fork, shares=shares))
            branch.tokens = tokens.cut(length)
            self._write(branch, tokens)
        else:
            plant = partial(Branches.plant, key=branch.key, ids=tokens.ids())
            send(partial(plant, salt=tokens.salt, lora=tokens.lora))

    def _write(
        self, branch: _Branch, tokens: Tokens, how: Callable[..., None] = Branches.write
    ) -> None:
        if (keep := branch.tokens.common(tokens)) < tokens.length:
            branch.tokens = tokens
            branch.tree.send(partial(how, key=branch.key, keep=keep, ids=tokens.ids(keep)))
