"""Draw n samples of one prompt."""

import argparse
import json
import sys
import time
from dataclasses import asdict
from textwrap import indent
from typing import Any

import kvfork
from kvfork.cli import options
from kvfork.cli.terminal import printable
from kvfork.outputs import Result
from kvfork.params import BeamSearchParams, SamplingParams

FORMAT_VERSION = 1


def configure(parser: argparse.ArgumentParser) -> None:
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("prompt", nargs="?", help="text, or - to read it from standard input")
    prompt.add_argument("--token-ids", type=options.integers, metavar="ID,...", help="a raw prompt")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    options.add_vote_options(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    options.add_sampling_options(parser, max_tokens=128)
    beams = parser.add_argument_group("beam search", argument_default=argparse.SUPPRESS)
    beams.add_argument("--beam-width", type=int, help="search with this many beams, not sample")
    beams.add_argument("--length-penalty", type=float, help="the power of length in a score")
    beams.add_argument("--early-stopping", action="store_true", help="stop at width beams ended")
    options.add_engine_options(parser)


def run(args: argparse.Namespace) -> None:
    if args.confidence is not None and "beam_width" in args:
        raise ValueError("--confidence does not go with --beam-width")
    options.check_vote(args)
    params, sureness = _params(args), {}
    prompt = sys.stdin.read() if args.prompt == "-" else args.prompt
    if not (args.token_ids or (prompt and prompt.strip())):
        raise ValueError("the prompt is empty")

    with options.open_llm(args, kvfork.LLM) as llm:
        chat = not (args.raw or args.token_ids) and llm.tokenizer and llm.tokenizer.chat_template
        given: Any = args.token_ids or ([{"role": "user", "content": prompt}] if chat else prompt)
        start = time.perf_counter()
        if isinstance(params, BeamSearchParams):
            with llm.branch(given) as root:
                [result] = llm.beam_search([root.token_ids], params)
        elif args.confidence is not None:
            [vote] = llm.vote([given], args.vote, params, args.confidence, merge=args.merge)
            result, sureness = vote.result, {"confidence": vote.confidence}
        else:
            [result] = llm.chat(given, params) if chat else llm.generate([given], params)
        seconds = time.perf_counter() - start
    report: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "backend": llm.backend,
        "seconds": seconds,
        "tokens_per_second": sum(len(output.token_ids) for output in result.outputs) / seconds,
    }
    if args.vote is not None:
        report |= {"votes": result.vote(args.vote), **sureness}
    if args.json:
        outputs = [asdict(o) | {"cumulative_logprob": o.cumulative_logprob} for o in result.outputs]
        print(json.dumps(report | asdict(result) | {"outputs": outputs}))
    else:
        print(printable("\n".join(_lines(result, report))))


def _params(args: argparse.Namespace) -> SamplingParams | BeamSearchParams:
    sampling, beams = options.given(args), options.given(args, BeamSearchParams)
    searching = "beam_width" in args
    for name in sampling.keys() - beams if searching else beams.keys() - sampling:
        relation = "does not go with" if searching else "needs"
        raise ValueError(f"--{name.replace('_', '-')} {relation} --beam-width")
    return BeamSearchParams(**beams) if searching else SamplingParams(**sampling)


def _lines(result: Result, report: dict[str, Any]) -> list[str]:
    lines = []
    for output in result.outputs:
        notes = [f"{len(output.token_ids)} tokens", output.finish_reason]
        if output.score is not None:
            notes.append(f"score {output.score:.3f}")
        lines += [f"[{output.index}] {', '.join(notes)}", indent(output.text, "    "), ""]
    if "votes" in report:
        votes = report["votes"]
        sure = (
            f"; the first leads with confidence {report['confidence']:.3f}"
            if votes and "confidence" in report
            else ""
        )
        lines += [f"votes    {votes.total()} of {len(result.outputs)} samples answered{sure}"]
        lines += [f"{count:>7}  {answer}" for answer, count in votes.items()] + [""]
    memory = result.memory
    return [
        *lines,
        f"blocks   {memory['total_physical_blocks']:,} used, against "
        f"{memory['total_logical_blocks']:,} with no sharing ({memory['memory_saved_pct']}% saved)",
        f"copies   {memory['cow_events']:,}",
        f"speed    {report['tokens_per_second']:,.1f} tokens a second ({report['seconds']:.2f} s)",
        f"backend  {report['backend']}",
    ]
