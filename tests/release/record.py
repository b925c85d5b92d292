"""Writes what the installed kvfork gives into data/COMMIT/.

Run it with the Python of an environment that has that release, never with the code under test:

    PYTHONPATH=tests OTHER_VENV/bin/python -m release.record COMMIT
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from release import commands, interface, routes, trees
from release.checkpoint import KINDS, save_checkpoint
from release.draws import LATER_DRAWS
from release.pinned import DATA

from kvfork import LLM


def save(name, entries):
    """A line for each entry, so that a diff shows which has changed."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    (DATA / sys.argv[1] / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def rounded(entries):
    return json.loads(json.dumps(entries), parse_float=lambda text: round(float(text), 5))


def record_tree(folder, kind):
    folder.mkdir()
    path = DATA / sys.argv[1] / f"tree.{kind}.safetensors"
    with LLM(save_checkpoint(folder, kind), backend="native", num_blocks=64) as llm:
        llm.save(trees.grow(llm), path)
        return trees.go_on(llm, llm.load(path))


def record(folder):
    model = save_checkpoint(folder)
    save("interface", interface.describe())
    flags = {command: commands.flags_of(command) for command in commands.COMMANDS}
    save("flags", {"kvfork": commands.flags_of(), **flags})
    save("plans", {pool: commands.plan(pool) for pool in commands.PLANS})
    with LLM(model, backend="native", num_blocks=256) as llm:
        save("draws", rounded({name: draw(llm) for name, draw in LATER_DRAWS.items()}))
    save("trees", rounded({kind: record_tree(folder / kind, kind) for kind in KINDS}))
    with routes.serving(model) as port:
        save("replies", rounded({name: routes.reply(port, name) for name in routes.LATER_REQUESTS}))
        parts = routes.fields, routes.metrics, routes.streamed_chat
        save("server", {part.__name__: part(port) for part in parts})
    for source in DATA.glob("prompts.*"):
        target = folder / f"job{source.suffix}.jsonl"
        commands.batch(model, source.name, target)
        lines = target.read_text().replace(model, commands.MODEL)
        (DATA / sys.argv[1] / target.name).write_text(lines)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        record(Path(temporary))
