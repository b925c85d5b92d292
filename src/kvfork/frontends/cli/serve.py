"""Serve a model through the OpenAI API."""

import argparse
import os
import signal
import sys

import kvfork
from kvfork.frontends.cli import options
from kvfork.frontends.cli.terminal import printable
from kvfork.frontends.openai.settings import ServerSettings
from kvfork.params import DEFAULT_MODEL

KEY_VARIABLE = "KVFORK_API_KEY"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="the same as --model")
    parser.add_argument("--host", default="127.0.0.1", help="default 127.0.0.1: this machine only")
    parser.add_argument("--port", type=int, default=8000, help="default 8000; 0 takes a free one")
    parser.add_argument(
        "--api-key",
        action="append",
        metavar="KEY",
        help=f"ask for it; give one for each user (default ${KEY_VARIABLE})",
    )
    parser.add_argument(
        "--shared-cache", action="store_true", help="let all clients hit each other's prompts"
    )
    parser.add_argument("--served-model-name", metavar="NAME", help="in the API (default MODEL)")
    parser.add_argument(
        "--parse-reasoning", action="store_true", help="take <think> out of every chat's content"
    )
    defaults = ServerSettings()
    add = parser.add_argument_group("limits", argument_default=argparse.SUPPRESS).add_argument
    add("--max-body-size", metavar="SIZE", help=f"default {defaults.max_body_size >> 20}MiB")
    for name, meaning in (
        ("max_n", "n or best_of"),
        ("max_prompts", "prompts in a request"),
        ("max_samples", "samples of all prompts in a request"),
        ("max_queue", "requests in progress"),
        ("body_timeout", "seconds that a request's body may stall"),
        ("shutdown_timeout", "seconds for requests to finish after SIGTERM"),
    ):
        text = f"{meaning} (default {getattr(defaults, name)})"
        add(f"--{name.replace('_', '-')}", type=int, metavar="N", help=text)
    options.add_engine_options(parser, merge=True)


def run(args: argparse.Namespace) -> None:
    if args.positional_model is not None:
        if "model" in args:
            raise ValueError("give MODEL or --model, not both")
        args.model = args.positional_model
    if args.api_key is None:
        args.api_key = os.environ.get(KEY_VARIABLE)
    settings = ServerSettings(**options.given(args, ServerSettings))
    options.need_extra("server", "fastapi", "uvicorn", "prometheus_client")
    from kvfork.frontends.server.listener import bind, create_server, listen

    with bind(args.host, args.port) as listener, options.open_llm(args, kvfork.AsyncLLM) as llm:
        from kvfork.frontends.server.app import create_app

        name = settings.served_model_name or getattr(args, "model", DEFAULT_MODEL)
        server = create_server(create_app(llm, name, settings), settings)
        # uvicorn raises the signal again once it has drained, which would else end the process.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        print(printable(f"serving {name} on {listen(listener)}"), file=sys.stderr, flush=True)
        server.run([listener])
