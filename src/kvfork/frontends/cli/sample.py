"""Draw n samples of one prompt."""

import argparse
import json
import sys
import time
from collections.abc import Iterable
from dataclasses import asdict, replace
from textwrap import indent
from typing import Any

import kvfork
from kvfork.frontends.cli import options
from kvfork.frontends.cli.streaming import show
from kvfork.frontends.cli.terminal import printable
from kvfork.grading.voting import Answering
from kvfork.outputs import Delta, Output, Result
from kvfork.params import BeamSearchParams, SamplingParams

FORMAT_VERSION = 1


def configure(parser: argparse.ArgumentParser) -> None:
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("prompt", nargs="?", help="text, or - to read it from standard input")
    prompt.add_argument("--token-ids", type=options.integers, metavar="ID,...", help="a raw prompt")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--system", metavar="TEXT", help="a system message before the prompt")
    parser.add_argument("--stream", action="store_true", help="print the text as it is drawn")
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
    if args.stream and (args.confidence is not None or "beam_width" in args):
        raise ValueError("--stream does not go with --confidence or --beam-width")
    if args.stream and args.compare is not None and args.vote is None:
        raise ValueError(
            "with --stream, --compare needs --vote: a stream does not set reasoning apart"
        )
    if args.weight and "beam_width" in args:
        raise ValueError("--weight does not go with --beam-width")
    options.check_vote(args)
    params, sureness = _params(args), {}
    prompt = sys.stdin.read() if args.prompt == "-" else args.prompt
    if not (args.token_ids or (prompt and prompt.strip())):
        raise ValueError("the prompt is empty")

    with options.open_llm(args, kvfork.LLM) as llm:
        chat = not (args.raw or args.token_ids) and llm.tokenizer and llm.tokenizer.chat_template
        given: Any = args.token_ids or prompt
        if chat:
            given = [{"role": "system", "content": args.system}] * (args.system is not None)
            given.append({"role": "user", "content": prompt})
        elif args.system is not None:
            raise ValueError("--system needs a chat template, and neither --raw nor --token-ids")
        start = time.perf_counter()
        if isinstance(params, BeamSearchParams):
            [result] = llm.beam_search([given], params)
        elif args.stream:
            _stream(args, llm.stream(given, params), llm)
            return
        elif args.confidence is not None:
            rules = {name: vars(args)[name] for name in ("compare", "weight", "cut_off", "merge")}
            [vote] = llm.vote([given], args.vote, params, args.confidence, **rules)
            result, sureness = vote.result, {"confidence": vote.confidence}
        else:
            [result] = llm.generate([given], params)
        report = _report(result.outputs, llm, time.perf_counter() - start)
    if options.votes(args):
        report |= _votes(args, result.outputs) | sureness
    if args.json:
        outputs = [asdict(o) | {"cumulative_logprob": o.cumulative_logprob} for o in result.outputs]
        print(json.dumps(report | asdict(result) | {"outputs": outputs}))
    else:
        print(printable("\n".join(_lines(result, report))))


def _stream(args: argparse.Namespace, deltas: Iterable[Delta], llm: "kvfork.LLM") -> None:
    head, start = {"format_version": FORMAT_VERSION}, time.perf_counter()
    outputs = show(deltas, head if args.json else None)
    report = _report(outputs, llm, time.perf_counter() - start)
    if options.votes(args):
        report |= _votes(args, outputs)
    lines = [*_vote_lines(report, len(outputs)), *_speed_lines(report)]
    print(json.dumps(report) if args.json else printable("\n".join(lines)))


def _report(outputs: list[Output], llm: "kvfork.LLM", seconds: float) -> dict[str, Any]:
    stats = llm.stats()
    return {
        "format_version": FORMAT_VERSION,
        "backend": llm.backend,
        "seconds": seconds,
        "tokens_per_second": sum(len(output.token_ids) for output in outputs) / seconds,
        "tokens_drafted": stats.tokens_drafted,
        "tokens_accepted": stats.tokens_accepted,
    }


def _votes(args: argparse.Namespace, outputs: list[Output]) -> dict[str, Any]:
    answering = Answering.of(args.vote, args.cut_off, args.compare, args.weight)
    votes = answering.tally(outputs)
    answered = replace(answering, weight=None).tally(outputs) if args.weight else votes
    return {"votes": votes, "cut_off": votes.cut_off, "answered": answered.total()}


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
    memory = result.memory
    return [
        *lines,
        *_vote_lines(report, len(result.outputs)),
        f"blocks   {memory['total_physical_blocks']:,} used, against "
        f"{memory['total_logical_blocks']:,} with no sharing ({memory['memory_saved_pct']}% saved)",
        f"copies   {memory['cow_events']:,}",
        *_speed_lines(report),
    ]


def _vote_lines(report: dict[str, Any], samples: int) -> list[str]:
    if (votes := report.get("votes")) is None:
        return []
    head = f"votes    {report['answered']} of {samples} samples answered"
    if report["cut_off"]:
        head += f"; {report['cut_off']} {options.CUT_OFF}"
    if votes and "confidence" in report:
        head += f"; the first leads with confidence {report['confidence']:.3f}"
    return [head, *(f"{round(count, 2):>7}  {answer}" for answer, count in votes.items()), ""]


def _speed_lines(report: dict[str, Any]) -> list[str]:
    return [
        f"speed    {report['tokens_per_second']:,.1f} tokens a second ({report['seconds']:.2f} s)",
        f"backend  {report['backend']}",
        *options.drafts_lines(report["tokens_drafted"], report["tokens_accepted"]),
    ]
