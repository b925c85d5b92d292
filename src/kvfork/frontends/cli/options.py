"""Flags that several commands share. They carry the names of the Python arguments."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from kvfork.arguments.checks import integer, need_extra
from kvfork.grading.comparison import compare_from_text, comparison_of
from kvfork.grading.finding import compile_pattern
from kvfork.params import MOST_VOTES, SamplingParams, StructuredOutputsParams, check_confidence
from kvfork.scheduler.router import MAX_WORKERS

T = TypeVar("T")

CUT_OFF = "had no vote, being cut off by --max-tokens (--cut-off counts them)"

_ENGINE = (
    "model", "tokenizer", "revision", "max_model_len", "chat_template", "dtype", "device",
    "backend", "threads", "block_size", "kv_memory", "num_blocks", "max_batch_tokens",
    "max_num_seqs", "prefix_cache", "share", "merge", "quantization", "kv_dtype", "hf_token",
    "download_dir", "speculate",
)  # fmt: skip


def add_engine_options(parser: argparse.ArgumentParser, *, merge: bool = False) -> None:
    group = parser.add_argument_group("engine", argument_default=argparse.SUPPRESS)
    add = group.add_argument
    add(
        "--model",
        help="a hub id, a folder, a GGUF file or owner/repo:Q4_K_M "
        "(default HuggingFaceTB/SmolLM2-135M-Instruct)",
    )
    add("--tokenizer", help="a hub id or a folder (default: the model's)")
    add("--revision", help="a branch, a tag or a commit of the model on the hub")
    add("--hf-token", help="for a gated or private model (default: $HF_TOKEN, or the login's)")
    add("--download-dir", help="the cache of the hub's files (default: its client's)")
    add("--max-model-len", type=int, help="a shorter context than the model's")
    add("--chat-template", help="Jinja text or its file, in place of the tokenizer's")
    add("--dtype", help="auto, bfloat16, float16 or float32")
    add("--quantization", help="int8, int4 or fp8: quantise the weights as they load")
    add("--kv-dtype", help="auto, or int8 for a cache of half the size")
    add("--device", help="auto, cpu, cuda or cuda:N")
    add("--backend", help="auto, native, torch, triton or triton-graphs")
    add("--threads", type=int, help="default: the physical cores that this process may use")
    add("--block-size", type=int, help="tokens in a block (default 16)")
    add("--kv-memory", help="the pool's size, such as 2GiB (default: by the free memory)")
    add("--num-blocks", type=int, help="the pool's size, in blocks")
    add("--max-batch-tokens", type=int, help="tokens computed in one step (default: by the device)")
    add("--max-num-seqs", type=int, help="sequences in one step (default: by the device)")
    add("--prefix-cache", action=argparse.BooleanOptionalAction, help="reuse blocks (default)")
    add("--share", action=argparse.BooleanOptionalAction, help="share blocks at a fork (default)")
    add(
        "--merge",
        action=argparse.BooleanOptionalAction,
        help="run samples as one while their tokens are the same"
        + (" (default)" if merge else " (default only with --confidence)"),
    )
    add(
        "--speculate",
        nargs="?",
        const=True,
        type=_speculation,
        metavar="auto|true|false",
        help="check drafts where that pays (default), whenever they are likely, or never",
    )
    add("--no-speculate", dest="speculate", action="store_false", help="--speculate false")
    if merge:
        parser.set_defaults(merge=True)


def add_worker_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("workers").add_argument
    add("--ray", nargs="?", const="local", metavar="ADDRESS", help="default: a new local cluster")
    add("--workers", type=int, metavar="N", help="engines on Ray (default: one a GPU or machine)")


def worker_arguments(args: argparse.Namespace) -> dict[str, Any]:
    """Those of `LLM`, checked before anything is loaded."""
    if args.workers is not None:
        integer("--workers", args.workers, 1, MAX_WORKERS)
        if args.ray is None:
            raise ValueError("--workers needs --ray")
    if args.ray is None:
        return {}
    need_extra("ray", "ray")
    return {"ray": args.ray, "data_parallel_size": args.workers}


def add_vote_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--vote", metavar="REGEX", help="tally each sample's last match")
    parser.add_argument(
        "--compare",
        metavar="HOW",
        help="join equal answers: math, exact, module:f or file.py:f. Alone, it finds them too",
    )
    parser.add_argument("--weight", choices=["confidence"], help="weigh each sample's vote")
    parser.add_argument(
        "--cut-off", action="store_true", help="let a sample that --max-tokens ended vote too"
    )
    parser.add_argument(
        "--confidence",
        type=float,
        metavar="P",
        help=f"end the vote once its leader is this sure; --n is the most (default {MOST_VOTES})",
    )


def votes(args: argparse.Namespace) -> bool:
    return args.vote is not None or args.compare is not None


def check_vote(args: argparse.Namespace) -> None:
    """Before any model is loaded."""
    if args.vote is not None:
        compile_pattern(args.vote)
    if args.compare is not None:
        args.compare = compare_from_text(args.compare)
        comparison_of(args.compare)  # A user's function is imported.
    for name in ("cut_off", "confidence", "weight"):
        if not (votes(args) or vars(args)[name] is None or vars(args)[name] is False):
            raise ValueError(f"--{name.replace('_', '-')} needs --vote or --compare")
    if args.weight:
        vars(args).setdefault("min_confidence", 0.0)
    if args.confidence is not None:
        check_confidence(args.confidence)
        vars(args).setdefault("n", MOST_VOTES)
        vars(args).setdefault("merge", True)


def add_sampling_options(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    group = parser.add_argument_group("sampling", argument_default=argparse.SUPPRESS)
    add = group.add_argument
    add("--n", "-n", type=int, help="samples to return (default 1)")
    add("--best-of", type=int, help="draw this many, and keep the n with the best mean logprob")
    add("--max-tokens", type=int, default=max_tokens, help=f"per sample (default {max_tokens})")
    add("--min-tokens", type=int, help="do not stop before this many")
    add("--seed", type=int, help="the same seed gives the same samples")
    add("--temperature", type=float, help="0 is greedy (default 1)")
    add("--top-k", type=int, help="keep the k likeliest tokens")
    add("--top-p", type=float, help="keep the likeliest tokens that make up this probability")
    add("--min-p", type=float, help="keep tokens with this share of the best one's probability")
    add("--repetition-penalty", type=float, help="above 1, discourages tokens already present")
    add("--presence-penalty", type=float, help="taken once from each token already drawn")
    add("--frequency-penalty", type=float, help="taken for each time that a token was drawn")
    add("--logit-bias", type=_biases, metavar="ID=BIAS,...", help="added to these tokens' logits")
    add("--stop", action="append", help="a string that ends a sample; may be repeated")
    add("--stop-token-ids", type=integers, metavar="ID,...", help="tokens that end a sample")
    add("--include-stop-str-in-output", action="store_true", help="keep what stopped the text")
    add("--ignore-eos", action="store_true", help="go on past the end-of-sequence token")
    add("--top-logprobs", type=int, help="likeliest tokens to report at each position")
    add("--logprobs-mode", help="raw (the model's), sampling (of what was drawn from) or both")
    add("--return-entropy", action="store_true", help="report the entropy at each token")
    add("--min-confidence", type=float, help="prune a sample once its confidence falls below this")
    add("--confidence-window", type=int, help="tokens in the mean of confidence (default 2048)")
    add("--allowed-token-ids", type=integers, metavar="ID,...", help="draw only these tokens")
    add("--skip-special-tokens", action=argparse.BooleanOptionalAction, help="in text (default)")
    add("--prediction", metavar="TEXT", help="what samples may well repeat; changes no result")
    grammar = parser.add_argument_group("grammar", argument_default=argparse.SUPPRESS)
    add = grammar.add_mutually_exclusive_group().add_argument
    add("--json-schema", metavar="SCHEMA", help="a JSON schema, or its file, that samples fit")
    add("--regex", help="a regular expression that samples match in full")
    add("--choice", action="append", help="a text that a sample may be; repeat it for each")


def engine_arguments(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in _ENGINE}


def given(args: argparse.Namespace, params: Any = SamplingParams) -> dict[str, Any]:
    """The flags that were given for the fields of a dataclass."""
    values = vars(args) | _grammar(args)
    return {field.name: values[field.name] for field in fields(params) if field.name in values}


def _grammar(args: argparse.Namespace) -> dict[str, StructuredOutputsParams]:
    kinds = {name: vars(args)[name] for name in ("regex", "choice") if name in args}
    if "json_schema" in args:
        text = args.json_schema
        if text.lstrip().startswith("{"):
            kinds["json"] = text
        elif Path(text).expanduser().exists():
            kinds["json"] = Path(text).expanduser().read_text("utf-8-sig")
        else:
            raise ValueError(f"--json-schema is neither a JSON object nor a file: {text}")
    return {"structured_outputs": StructuredOutputsParams(**kinds)} if kinds else {}


def open_llm(args: argparse.Namespace, kind: Callable[..., T], **more: Any) -> T:
    """`kind` is `kvfork.LLM` or `kvfork.AsyncLLM`, named late so that --help waits for no torch."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    return kind(**engine_arguments(args), **more)


def drafts_lines(drafted: int, accepted: int) -> list[str]:
    """For a summary."""
    return [f"drafts   {accepted:,} tokens kept of {drafted:,}"] if drafted else []


def _speculation(text: str) -> bool | str:
    values: dict[str, bool | str] = {"auto": "auto", "true": True, "false": False}
    if text.lower() not in values:
        raise argparse.ArgumentTypeError(f"expected auto, true or false, not {text!r}")
    return values[text.lower()]


def integers(text: str) -> list[int]:
    try:
        return [int(part) for part in text.replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected integers like 20,30,10, not {text!r}") from None


def _biases(text: str) -> dict[int, float]:
    try:
        return {int(token): float(bias) for token, bias in (p.split("=") for p in text.split(","))}
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected pairs like 5=-100,9=2, not {text!r}") from None
