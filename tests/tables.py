"""Block tables written out in full: the oracle for shared runs, and a way to make those by hand."""

from itertools import groupby, islice

import numpy as np

from kvfork.scheduler.kinds import Kind
from kvfork.scheduler.shared_runs import SharedRuns


def holders_of(tables):
    """For each block, the tables that have it. A block goes by its depth too."""
    holders = {}
    for number, table in enumerate(tables):
        for place in enumerate(table):
            holders.setdefault(place, []).append(number)
    return holders


def runs_of(tables, addresses=None):
    """`addresses` has a function of a block for each kind."""
    holders = holders_of(tables)
    runs = [(some, list(places)) for some, places in groupby(holders, holders.get)]
    return SharedRuns(
        np.int32([(places[0][0], len(places), len(some)) for some, places in runs]),
        np.int32([number for some, _ in runs for number in some]),
        {
            kind: np.int32([address(block) for _, block in holders])
            for kind, address in (addresses or {Kind.FULL: int}).items()
        },
    )


def tables_of(runs, kind):
    tables, holders, addresses = {}, iter(runs.holders), iter(runs.addresses[kind].tolist())
    for start, blocks, count in runs.table:
        own = list(islice(addresses, blocks))
        for number in islice(holders, count):
            assert len(tables.setdefault(number, [])) == start
            tables[number] += own
    return [tables[number] for number in sorted(tables)]


def check_runs(runs, tables):
    """No run could be longer."""
    expected = runs_of(tables)
    assert runs.table.tolist() == expected.table.tolist()
    assert runs.holders.tolist() == expected.holders.tolist()
