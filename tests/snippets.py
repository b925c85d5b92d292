"""The Python and the commands in the docs."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = {page.stem: page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def snippets(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text("utf-8"), re.M | re.S)


def commands(start=""):
    """The words of each command, on any page, that begins with `start`."""
    script = "".join(block for page in PAGES for block in snippets(page, "sh"))
    lines = script.replace("\\\n", "").replace(" && ", "\n").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith(start)]


def run_page(page, replacements=(), only=slice(None), **names):
    """Runs a page's snippets as one script, which may assume `names`. Returns what it defined."""
    source = "\n".join(snippets(page)[only])
    for old, new in dict(replacements).items():
        assert old in source
        source = source.replace(old, new)
    names["__name__"] = "__main__"
    exec(compile(source, f"<{page}>", "exec"), names)
    return names
