"""Prints what the package requires. Usage: python scripts/requirements.py [EXTRA,EXTRA...]"""

import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))[
    "project"
]


def of_extras(extras: str) -> Iterator[str]:
    for extra in filter(None, extras.split(",")):
        for one in PROJECT["optional-dependencies"][extra]:
            own = one.removeprefix("kvfork[")
            yield from [one] if own == one else of_extras(own.removesuffix("]"))


print(*PROJECT["dependencies"], *of_extras(",".join(sys.argv[1:])), sep="\n")
