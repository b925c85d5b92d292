"""Workers on threads of this process, in place of Ray's. All that passes is still pickled."""

import pickle
import threading
from functools import partial

from steps import PATIENCE, wait_until

from kvfork.client.workers.actor import Actor, Recipe
from kvfork.client.workers.link import ClusterGoneError
from kvfork.client.workers.messages import WorkerLostError
from kvfork.client.workers.start import start

LOADING = threading.Lock()  # transformers sets PyTorch's default dtype while it loads.


def copied(value):
    return pickle.loads(pickle.dumps(value))


class NearRemote:
    def __init__(self, recipe):
        self.recipe, self.actor, self.life = recipe, Actor(), None
        self.may_open, self.closed = threading.Event(), False
        self.may_open.set()
        self.on_send = lambda commands: None

    @property
    def worker(self):
        return self.actor._lives[self.life]

    @property
    def client(self):
        return self.worker._client

    def open(self, life):
        assert self.may_open.wait(PATIENCE)
        if self.closed:
            raise ClusterGoneError("it is closed")
        self.actor.close()
        with LOADING:
            opened = copied(self.actor.open(life, self.recipe))
        self.life = life
        return opened

    def send(self, life, commands):
        self.on_send(commands)
        self._check(life)
        self.actor.send(life, copied(commands))

    def receive(self, life):
        self._check(life)
        data = self.actor.receive(life)
        self._check(life)
        return data

    def kill(self, *, for_good=False, stays_down=False):
        """Nothing more is heard of it, though its engine may be held in a step."""
        if stays_down:
            self.may_open.clear()
        self.life = None
        for worker in list(self.actor._lives.values()):
            worker._outbox.put(WorkerLostError("it was killed"))
        if for_good:
            self.closed = True
            self.may_open.set()
            self.actor.close()

    def _check(self, life):
        if life != self.life:
            raise WorkerLostError("it was killed")


def start_near(model, options, workers, address):
    remotes = [NearRemote(Recipe(lambda: model, options, 1, 1)) for _ in range(workers or 1)]
    client = start(remotes, lambda tensor: partial(copied, tensor.detach().clone()))
    client.remotes = remotes
    return client


def remotes(llm):
    return llm.client.remotes


def computed(llm):
    """Tokens, by worker."""
    return [one.client.stats().tokens_computed for one in remotes(llm)]


def busy(llm):
    """The workers that have a task."""
    return [one for one in remotes(llm) if one.life is not None and one.worker._tasks]


def kill(llm, *some, stays_down=False):
    """Returns once the client knows."""
    for remote in some:
        at = remotes(llm).index(remote)
        before = llm.client.workers[at].restarts
        remote.kill(stays_down=stays_down)
        wait_until(lambda: llm.client.workers[at].restarts > before)  # noqa: B023


def all_up(llm):
    for remote in remotes(llm):
        remote.may_open.set()
    wait_until(lambda: all(one.up for one in llm.client.workers))
