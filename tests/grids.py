"""Of a costly grid of cases, a run takes only some, unless it is given `--all-cases`.

`@pytest.mark.grid(6)` takes six that differ in as many values as they can, and always the same six.
With 0, it suits a single test too.
`@pytest.mark.grid("a", "b")` takes those whose id has one of these between its dashes.
"""

from collections import defaultdict
from zlib import crc32


def left_out(items):
    grids = defaultdict(list)
    for item in items:
        if mark := item.get_closest_marker("grid"):
            grids[item.function, mark.args].append(item)
    return {
        case for (_, wanted), cases in grids.items() for case in {*cases} - _taken(cases, wanted)
    }


def _taken(cases, wanted):
    if isinstance(wanted[0], str):
        named = {one for one in cases if {*wanted} & {*one.callspec.id.split("-")}}
        return named or set(cases)  # Others were asked for by their ids.
    rest = sorted(cases, key=lambda one: crc32(one.name.encode()))
    taken, seen = set(), defaultdict(int)
    for _ in range(min(wanted[0], len(rest))):
        rarest = min(rest, key=lambda one: sum(seen[value] for value in _values(one)))
        rest.remove(rarest)
        taken.add(rarest)
        for value in _values(rarest):
            seen[value] += 1
    return taken


def _values(case):
    """Not their reprs, which may have addresses, and so differ from worker to worker."""
    return enumerate(case.callspec.id.split("-"))
