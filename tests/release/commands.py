"""Runs of the `kvfork` command."""

import io
import json
import re
from contextlib import redirect_stdout, suppress

from release.pinned import DATA

from kvfork.frontends.cli import main

COMMANDS = ["sample", "simulate", "plan", "batch", "serve"]
ENGINE = ["--threads=1", "--num-blocks=256"]
MODEL = "/the/model"  # Stands for the model's folder, which each line of a job names.
PLANS = {
    "unlimited": ["--n=1,4", "--block-size=16"],
    "tight": ["--n=4", "--num-blocks=110"],
}


def output_of(*arguments):
    with redirect_stdout(io.StringIO()) as printed:
        assert main(list(arguments)) == 0
    return printed.getvalue()


def flags_of(*command):
    """Each flag in the help, and whether it takes a value."""
    with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        main([*command, "--help"])
    flags = {}
    for line in re.findall(r"^  (-\S+(?: \S+)*)", printed.getvalue(), re.MULTILINE):
        spelling = re.match(r"(?:-[\w-]+(?: [A-Z\[{]\S*)?(?:,? |$))+", line)[0].split()
        last = spelling[-1]
        value = "none" if last[0] == "-" else "optional" if last[0] == "[" else "required"
        flags |= {word.rstrip(","): value for word in spelling if word[0] == "-"}
    return flags


def sample(model):
    flags = ["--n=2", "--seed=4", "--max-tokens=8", "--vote=[a-z]", "--json", *ENGINE]
    flags.append("--cut-off")  # The changelog's upgrade step.
    report = json.loads(output_of("sample", "name a colour.", f"--model={model}", *flags))
    return report | dict.fromkeys(report.keys() & {"backend", "seconds", "tokens_per_second"})


def simulate():
    flags = ["--prompt-length=100", "--gen-lengths=20,30,10", "--json"]
    return json.loads(output_of("simulate", *flags))


def plan(pool):
    flags = ["--kv-bytes-per-token=1024", "--json", *PLANS[pool]]
    return json.loads(output_of("plan", str(DATA / "trace.jsonl"), *flags))


def batch(model, source, target, *more):
    flags = ["--n=2", "--max-tokens=5", "--temperature=0.8", "--logit-bias=5=2", "--stop=q"]
    flags += [*ENGINE, *more]
    return main(["batch", str(DATA / source), str(target), f"--model={model}", *flags])
