"""Whether a chat template writes a message from its neighbours and the first few messages alone.

Then what it adds for more messages can be found without the middle of a long conversation. This
reads the template's syntax, and takes whatever it does not know for a look at everything.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

from jinja2 import Environment, TemplateSyntaxError, nodes

# Messages that a local template may look at, from either end. Dropping the rest in pairs keeps
# each one's parity, by which templates check that the roles alternate.
REACH = 6

_STATEFUL = ("namespace", "cycler", "joiner")
_Path = tuple[nodes.Node, ...]  # A node's ancestors, the nearest last.


@lru_cache(16)
def is_local(template: str) -> bool:
    source = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", template)  # transformers' own tag.
    try:
        tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
    except (TemplateSyntaxError, RecursionError):
        return False
    return _Reader(tree).is_local()


class _Reader:
    def __init__(self, tree: nodes.Template) -> None:
        self._nodes = list(_walk(tree, ()))
        self._lists = {"messages"}  # Names for the messages, perhaps without the first few.
        for assignment in tree.find_all(nodes.Assign):
            if isinstance(assignment.target, nodes.Name) and self._is_list(assignment.node):
                self._lists.add(assignment.target.name)

    def is_local(self) -> bool:
        loops = [(node, path) for node, path in self._nodes if self._is_loop(node)]
        cuts = sum(isinstance(n, nodes.Getitem) and self._is_list(n) for n, _ in self._nodes)
        if len(loops) != 1 or cuts > REACH - 2:
            return False
        [(loop, around)] = loops
        if getattr(loop, "test", None) or any(
            isinstance(n, nodes.For | nodes.Macro) for n in around
        ):
            return False
        return all(self._allows(node, path) for node, path in self._nodes)

    def _allows(self, node: nodes.Node, path: _Path) -> bool:
        if self._is_list(node):
            return self._list_is_read_locally(node, path)
        innermost = next((one for one in reversed(path) if isinstance(one, nodes.For)), None)
        if isinstance(node, nodes.Break):
            return not self._is_loop(innermost)
        if isinstance(node, nodes.Name) and node.name == "loop" and self._is_loop(innermost):
            return self._loop_is_read_locally(path)
        return not (isinstance(node, nodes.Name) and node.name in _STATEFUL)

    def _is_list(self, node: nodes.Node) -> bool:
        match node:
            case nodes.Name(ctx="load"):
                return node.name in self._lists
            case nodes.Getitem(arg=nodes.Slice(start=nodes.Const(value=1), stop=None, step=None)):
                return self._is_list(node.node)
        return False

    def _is_loop(self, node: nodes.Node | None) -> bool:
        return isinstance(node, nodes.For) and self._is_list(node.iter)

    def _list_is_read_locally(self, node: nodes.Node, path: _Path) -> bool:
        match parent := path[-1]:
            case nodes.For() | nodes.If() | nodes.Not() | nodes.Test(name="defined"):
                return True
            case nodes.Assign(target=nodes.Name()):
                return parent.target.name in self._lists  # type: ignore[attr-defined]
            case nodes.And() | nodes.Or():  # Its value may be the list.
                return self._list_is_read_locally(parent, path[:-1]) and not isinstance(
                    path[-2], nodes.For | nodes.Assign | nodes.Getitem
                )
            case nodes.Getitem():
                return self._is_list(parent) or _is_small(parent.arg) or _is_neighbour(parent.arg)
            case nodes.Filter(name="length" | "count"):
                return _is_compared_with_small(path[-2])
        return False

    def _loop_is_read_locally(self, path: _Path) -> bool:
        match path[-3:]:
            case _, _, nodes.Getattr(attr="first" | "last" | "previtem" | "nextitem"):
                return True
            case _, nodes.Mod(right=nodes.Const(value=2)), nodes.Getattr(attr="index0" | "index"):
                return True
            case nodes.Getitem(node=listed), step, _ if _is_neighbour(step):
                return self._is_list(listed)
            case _, comparison, nodes.Getattr(attr="index0" | "index"):
                return _is_compared_with_small(comparison)
        return False


def _walk(node: nodes.Node, path: _Path) -> Iterator[tuple[nodes.Node, _Path]]:
    for child in node.iter_child_nodes():
        yield child, (*path, node)
        yield from _walk(child, (*path, node))


def _is_small(node: nodes.Node) -> bool:
    node = node.node if isinstance(node, nodes.Neg) else node
    return isinstance(node, nodes.Const) and node.value in (0, 1)


def _is_compared_with_small(node: nodes.Node) -> bool:
    return isinstance(node, nodes.Compare) and all(_is_small(one.expr) for one in node.ops)


def _is_neighbour(node: nodes.Node) -> bool:
    """The index of the message before or after the loop's."""
    return (
        isinstance(node, nodes.Add | nodes.Sub)
        and isinstance(node.left, nodes.Getattr)
        and node.left.attr == "index0"
        and _is_small(node.right)
    )
