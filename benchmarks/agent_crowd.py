"""The part of `server.py`'s load test that is on the Responses and Messages APIs."""

import json
import random
import re
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection

from kvfork import LLM, SamplingParams

TIMEOUT = 600
ROUTES = ("/v1/responses", "/v1/messages")
PLAN = "Plan a week in Oslo, with a museum on each day. " * 8
TOO_LARGE = 1 << 30


def post(port: int, path: str, body: dict, patience: float | None = None) -> dict | None:
    """The reply's part with its token ids; or None, from a client that hangs up."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)) as connection:
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        if patience is not None:
            time.sleep(patience)
            return None
        text = connection.getresponse().read().decode()
    if not body.get("stream"):
        return json.loads(text)
    [last] = [
        json.loads(one) for one in re.findall("^data: (.*)", text, re.M) if "token_ids" in one
    ]
    return last.get("response", last)


def never_sent(port: int, path: str, length: int) -> int:
    """The status of a request that announces a body, and sends one byte of it."""
    with socket.create_connection(("127.0.0.1", port), TIMEOUT) as client:
        head = f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n{{"
        with suppress(ConnectionError):
            client.sendall(head.encode())
        return int(client.recv(12)[-3:])


def soak(port: int, llm: LLM, clients: int, new: int) -> bool:
    """Half of the clients go on from one response, and the others send its conversation."""
    common = {"ignore_eos": True, "return_token_ids": True}
    first = post(port, ROUTES[0], {"input": PLAN, "max_output_tokens": new, **common})
    said = {"role": "assistant", "content": first["output"][0]["content"][0]["text"]}

    def client(number: int) -> tuple[str, object]:
        path, question = ROUTES[number % 2], f"And on day {number}?"
        if number % 7 == 5:
            return "stalled", never_sent(port, path, 999) == 408
        if number % 7 == 6:
            return "too large", never_sent(port, path, TOO_LARGE) == 413
        body = {"seed": number, "stream": number % 4 < 2, **common}
        if path == ROUTES[0]:
            body |= {
                "input": question,
                "previous_response_id": first["id"],
                "max_output_tokens": new,
            }
        else:
            asked = [{"role": "user", "content": text} for text in (PLAN, question)]
            body |= {"messages": [asked[0], said, asked[1]], "max_tokens": new}
        if number % 5 == 0:
            return "hung up", not post(port, path, body, random.Random(number).uniform(0, 1))
        return "as when alone", post(port, path, body)

    with ThreadPoolExecutor(clients) as pool:
        outcomes = list(pool.map(client, range(clients)))
    right = Counter()
    for number, (kind, outcome) in enumerate(outcomes):
        if isinstance(outcome, dict):
            params = SamplingParams(max_tokens=new, ignore_eos=True, seed=number)
            [result] = llm.generate([outcome["prompt_token_ids"]], params, progress=False)
            outcome = result.outputs[0].token_ids == outcome["token_ids"]
        right[kind] += outcome
    for kind, count in sorted(Counter(kind for kind, _ in outcomes).items()):
        print(f"agents: {kind:14} {right[kind]} of {count}")
    return right.total() == clients
