"""With Ray itself, which is slow to start. The other tests have workers on threads."""

import ipaddress
import json
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from urllib.request import urlopen

import openai
import psutil
import pytest
import torch
from loras import with_lora
from ray_cluster import is_running, two_nodes
from safetensors.torch import load_file
from snippets import run_page
from steps import wait_until

from kvfork import SamplingParams, ServerClient
from kvfork.client.workers.cluster import lay_out

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]


@contextmanager
def serving(model, *flags):
    command = [sys.executable, "-m", "kvfork", "serve", model, "--port=0", "--num-blocks=512"]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(m[1] for line in server.stderr if (m := re.search(r"on (http\S+)", line)))
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield server, url
        finally:
            server.kill()


def test_a_server_on_two_nodes_loses_a_worker_and_then_a_node(tiny_model, make_llm):
    weights = {k: 1.1 * v for k, v in load_file(f"{tiny_model}/model.safetensors").items()}
    oracles = [make_llm(), make_llm()]
    oracles[1].load_weights(weights)
    fields = {"n": 2, "max_tokens": 100, "ignore_eos": True}
    flags = "--workers=2", "--threads=1", "--admin"
    with (
        two_nodes() as nodes,
        serving(tiny_model, f"--ray={nodes.address}", *flags) as (server, url),
        openai.OpenAI(base_url=url, api_key="key", max_retries=0, timeout=200) as client,
        ServerClient(url) as admin,
        ThreadPoolExecutor(4) as pool,
    ):
        seeds, versions, updated, enough = count(), [], threading.Event(), threading.Event()

        def load():
            while not enough.is_set():
                seed, late, found = next(seeds), updated.is_set(), [[], []]
                body = fields | {"seed": seed, "return_token_ids": True}
                asked = {"model": tiny_model, "prompt": f"abc {seed}", "stream": True}
                for chunk in client.completions.create(**asked, extra_body=body):
                    found[chunk.choices[0].index] += chunk.choices[0].token_ids
                params = SamplingParams(**fields, seed=seed)
                results = [llm.generate(f"abc {seed}", params)[0] for llm in oracles]
                version = [[one.token_ids for one in r.outputs] for r in results].index(found)
                assert version >= late
                versions.append(version)

        def await_more():
            before = len(versions)
            while len(versions) < before + 6:
                assert not [one.result() for one in loading if one.done()]
                enough.wait(0.01)

        loading = [pool.submit(load) for _ in range(4)]
        try:
            await_more()
            nodes.kill_a_worker()
            assert admin.load_weights(weights) == 1
            updated.set()
            await_more()
            nodes.kill_a_node()
            await_more()  # On the first worker, which was down for the update.
        finally:
            enough.set()
        assert [one.result() for one in loading] == [None] * 4
        assert (len(versions), set(versions)) == (next(seeds), {0, 1})
        wait_until(lambda: admin.request("GET", "/health")["workers_up"] == 1)
        server.send_signal(signal.SIGTERM)
        assert server.wait(60) == 0


def assert_private(processes):
    listening = [c for one in processes for c in one.net_connections() if c.status == "LISTEN"]
    addresses = [ipaddress.ip_address(one.laddr.ip) for one in listening]
    assert len(addresses) > 2
    assert all((getattr(one, "ipv4_mapped", None) or one).is_loopback for one in addresses)


OWN_CLUSTER = """
import sys, threading, ray
from kvfork.client.workers.cluster import Connection
starter = threading.Thread(target=Connection.acquire, args=["local"])
starter.start(), starter.join()
print(ray.cluster_resources(), flush=True)
sys.stdin.read()
"""


def test_its_own_cluster_is_on_loopback_and_dies_with_it():
    """Even if Ray was imported first, and the thread that asked for it has ended."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OWN_CLUSTER], **pipes) as process:
        try:
            assert b"node:127.0.0.1" in process.stdout.readline()
            family = (own := psutil.Process(process.pid)).children(recursive=True)
            assert_private([own, *filter(is_running, family)])
        finally:
            process.kill()
    wait_until(lambda: not any(map(is_running, family)))


@pytest.mark.grid(0)
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_servers_own_cluster_ends_with_it(tiny_model, ending):
    with serving(tiny_model, "--ray", "--workers=2") as (server, url):
        with urlopen(url.replace("/v1", "/health")) as health:
            assert json.load(health) == {"status": "ok", "workers": 2, "workers_up": 2}
        family = (own := psutil.Process(server.pid)).children(recursive=True)
        assert_private([own, *filter(is_running, family)])
        server.send_signal(ending)
        server.wait(60)
    wait_until(lambda: not any(map(is_running, family)))


@pytest.mark.grid(0)
def test_a_loaded_model_and_a_second_llm(tiny_model, make_llm):
    model, params = with_lora(tiny_model, dtype=torch.bfloat16), SamplingParams(n=40, seed=0)
    one, first = (make_llm(model, tokenizer=tiny_model, data_parallel_size=n) for n in (1, 2))
    second = make_llm(ray="local", dtype="bfloat16")
    second.load_weights(model)
    assert first.generate([5], params) == one.generate([5], params)
    first.close()
    assert second.generate([5], params) == one.generate([5], params)
    with pytest.raises(ValueError, match="dtype must be"):
        make_llm(data_parallel_size=2, dtype="half")


@pytest.mark.grid(0)
def test_the_docs():
    assert len({one.text for one in run_page("workers")["result"].outputs}) > 32


IN_A_SCRIPT = """
import signal, sys, ray
from kvfork import LLM
from kvfork.client.workers.cluster import Connection
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.3)
try:
    Connection.acquire("local")
except KeyboardInterrupt:
    llm = LLM(sys.argv[1], ray="local")
print(len(llm.generate("a")))
ray.shutdown()
try:
    llm.generate("a")
except OSError as error:
    print(error)
"""


@pytest.mark.grid(0)
def test_ctrl_c_as_ray_starts_and_a_shutdown_under_an_llm(tiny_model):
    printed = subprocess.check_output([sys.executable, "-c", IN_A_SCRIPT, tiny_model], timeout=200)
    assert printed == b"1\nRay has been shut down\n"


def test_an_address_with_no_cluster_is_refused_at_once(make_llm):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match=r"cannot connect to Ray at .*refused"):
            make_llm(ray=f"127.0.0.1:{unused.getsockname()[1]}")


def test_without_workers_ray_is_not_imported():
    code = "import sys, kvfork.frontends.server.app, kvfork.frontends.cli.serve, kvfork.llm;"
    code += "import kvfork.frontends.cli.batch; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_workers_are_laid_out_on_the_cluster():
    head, small, large = {}, {"CPU": 8}, {"CPU": 32, "GPU": 4}
    assert lay_out([head, small, small], None, None, on_gpus=False) == (2, 8, 1)
    assert lay_out([small, small], 4, None, on_gpus=False) == (4, 4, 2)
    assert lay_out([small, large], None, None, on_gpus=True) == (4, 8, 1)
    with pytest.raises(ValueError, match="room for 2 workers of 4 CPUs, not 3"):
        lay_out([small], 3, 4, on_gpus=False)
    with pytest.raises(ValueError, match="room for 4 workers of 8 CPUs and a GPU, not 5"):
        lay_out([large], 5, None, on_gpus=True)
