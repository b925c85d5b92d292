"""Serve a model through the OpenAI API."""

import argparse
import gc
import os
import signal
import sys
from dataclasses import replace

import kvfork
from kvfork.arguments.checks import need_extra
from kvfork.frontends.cli import options
from kvfork.frontends.cli.terminal import printable
from kvfork.frontends.openai.settings import ServerSettings
from kvfork.frontends.server import vllm_flags
from kvfork.params import DEFAULT_MODEL

KEY_VARIABLE, ADMIN_KEY_VARIABLE = "KVFORK_API_KEY", "KVFORK_ADMIN_KEY"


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
    parser.add_argument(
        "--generation-config",
        default=argparse.SUPPRESS,
        metavar="auto|FOLDER",
        help="take sampling defaults from the model's generation_config.json, or from a folder's",
    )
    _add_training_options(parser)
    defaults = ServerSettings()
    add = parser.add_argument_group("limits", argument_default=argparse.SUPPRESS).add_argument
    add("--max-body-size", metavar="SIZE", help=f"default {defaults.max_body_size >> 20}MiB")
    add("--max-update-size", metavar="SIZE", help="of streamed weights (default: by the model)")
    add(
        "--max-stored-size",
        metavar="SIZE",
        help=f"of all stored responses (default {defaults.max_stored_size >> 30}GiB)",
    )
    for name, meaning in (
        ("max_logprobs", "top logprobs of a token"),
        ("max_n", "n or best_of"),
        ("max_prompts", "prompts in a request"),
        ("max_samples", "samples of all prompts in a request"),
        ("max_queue", "requests in progress"),
        ("max_stored_responses", "responses that are stored"),
        ("max_stored_age", "seconds for which one is"),
        ("body_timeout", "seconds that a request's body may stall"),
        ("shutdown_timeout", "seconds for requests to finish after SIGTERM"),
    ):
        text = f"{meaning} (default {getattr(defaults, name)})"
        add(f"--{name.replace('_', '-')}", type=int, metavar="N", help=text)
    options.add_engine_options(parser, merge=True)
    options.add_worker_options(parser)
    vllm_flags.add(parser)


def _add_training_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("training", argument_default=argparse.SUPPRESS).add_argument
    add(
        "--admin-key",
        metavar="KEY",
        help=f"turn on the routes that change the model (default ${ADMIN_KEY_VARIABLE})",
    )
    add("--admin", action="store_true", help="turn them on with no key, on loopback only")
    add("--weights-dir", metavar="FOLDER", help="the only place whose folders they may read")
    add(
        "--lora-modules",
        nargs="+",
        action="extend",
        type=vllm_flags.lora_module,
        default=[],
        metavar="NAME=PATH",
        help="adapters to serve as models",
    )
    add("--logprobs-mode", metavar="MODE", help="raw_logprobs (default) or processed_logprobs")
    for flag, meaning in (
        ("--return-tokens-as-token-ids", "label logprobs like token_id:5, unless asked not to"),
        ("--enable-return-routed-experts", "give each choice its experts, unless asked not to"),
        ("--return-sampling-mask", "in /inference/v1/generate, list what could have been drawn"),
    ):
        add(flag, action="store_true", help=meaning)


def run(args: argparse.Namespace) -> None:
    if args.positional_model is not None:
        if "model" in args:
            raise ValueError("give MODEL or --model, not both")
        args.model = args.positional_model
    if args.api_key is None:
        args.api_key = os.environ.get(KEY_VARIABLE)
    vars(args).setdefault("admin_key", os.environ.get(ADMIN_KEY_VARIABLE))
    settings = ServerSettings(**options.given(args, ServerSettings))
    name = settings.served_model_name or getattr(args, "model", DEFAULT_MODEL)
    vllm_flags.check(args, name)
    workers = options.worker_arguments(args)
    need_extra("server", "fastapi", "uvicorn", "prometheus_client")
    from kvfork.frontends.server.access import is_loopback
    from kvfork.frontends.server.listener import bind, create_server, listen

    with (
        bind(args.host, args.port) as listener,
        options.open_llm(args, kvfork.AsyncLLM, **workers) as llm,
    ):
        from kvfork.frontends.server.app import create_app
        from kvfork.frontends.server.defaults import notice

        if settings.admin and not (settings.admin_key or is_loopback(listener.getsockname()[0])):
            settings = replace(settings, admin=False)
            print(
                "the admin routes are off: beyond loopback they need --admin-key", file=sys.stderr
            )
        if settings.enable_return_routed_experts and not llm.client.limits.routes:
            raise ValueError("--enable-return-routed-experts needs a native model with experts")
        for lora, path in args.lora_modules:
            llm.load_lora(lora, path)
        if said := notice(llm.client, settings):
            print(printable(said), file=sys.stderr)
        server = create_server(create_app(llm, name, settings), settings)
        # uvicorn raises the signal again once it has drained, which would else end the process.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        print(printable(f"serving {name} on {listen(listener)}"), file=sys.stderr, flush=True)
        gc.freeze()  # Or each full collection walks all of PyTorch, while every client waits.
        server.run([listener])
