"""Writes what the installed kvfork gives into data/.

The files there are from release 0.1.0 (commit d6d826a). To pin something more, run this with the
Python of an environment that has that release, never with the code under test:

    PYTHONPATH=tests OTHER_VENV/bin/python -m release.record
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from release import commands, interface, routes
from release.checkpoint import save_checkpoint
from release.draws import DRAWS
from release.pinned import DATA

from kvfork import LLM


def save(name, entries):
    """A line for each entry, so that a diff shows which has changed."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    (DATA / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def rounded(entries):
    return json.loads(json.dumps(entries), parse_float=lambda text: round(float(text), 5))


def record(folder):
    model = save_checkpoint(folder)
    save("interface", interface.describe())
    flags = {command: commands.flags_of(command) for command in commands.COMMANDS}
    save("flags", {"kvfork": commands.flags_of(), **flags})
    save("commands", rounded({"sample": commands.sample(model), "simulate": commands.simulate()}))
    save("plans", {pool: commands.plan(pool) for pool in commands.PLANS})
    with LLM(model, backend="native", num_blocks=256) as llm:
        save("draws", rounded({name: draw(llm) for name, draw in DRAWS.items()}))
    with routes.serving(model) as port:
        save("replies", rounded({name: routes.reply(port, name) for name in routes.REQUESTS}))
        parts = routes.fields, routes.metrics, routes.streamed_chat
        save("server", {part.__name__: part(port) for part in parts})
    for source in DATA.glob("prompts.*"):
        target = folder / f"job{source.suffix}.jsonl"
        commands.batch(model, source.name, target)
        lines = target.read_text().replace(model, commands.MODEL)
        (DATA / target.name).write_text(lines)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        record(Path(temporary))
