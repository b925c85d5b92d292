"""These tests use a GPU if there is one, and Triton's interpreter if not."""

import os
from dataclasses import replace

import pytest
import torch


def remembered(function, key_of):
    known = {}

    def call(*arguments):
        if (key := key_of(*arguments)) not in known:
            known[key] = function(*arguments)
        return known[key]

    return call


def skip_repeated_work(language, semantic):
    """Each type and each tensor's shape is worked out once, and equal shapes are not broadcast."""

    def attributes(cls):
        make = cls.__init__
        return lambda *arguments: make(made := object.__new__(cls), *arguments) or vars(made)

    block, tensor = language.block_type, language.tensor
    of_block = remembered(attributes(block), lambda of, shape: (of.name, *shape))
    of_tensor = remembered(attributes(tensor), lambda _, type: type.name)
    block.__init__ = lambda self, *arguments: vars(self).update(of_block(*arguments))
    tensor.__init__ = lambda self, handle, type: vars(self).update(
        of_tensor(None, type), handle=handle
    )

    def broadcast(self, a, b, unequal=semantic.broadcast_impl_value):
        equal = getattr(a.type, "shape", ()) == getattr(b.type, "shape", ())
        return (a, b) if equal else unequal(self, a, b)

    semantic.broadcast_impl_value = broadcast


if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined.

    from triton import language
    from triton.runtime import interpreter

    # Half of the interpreter's time goes to a check that it never reports, and to making types.
    builder, numpy_type = interpreter.interpreter_builder, interpreter._get_np_dtype
    builder.options = replace(builder.options, sanitize_overflow=False)
    builder.get_block_ty = remembered(builder.get_block_ty, lambda of, shape: (of.name, *shape))
    interpreter._get_np_dtype = remembered(numpy_type, lambda of: of.scalar.name)
    skip_repeated_work(language, language.semantic.TritonSemantic)


@pytest.fixture
def device():
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def short_spans(monkeypatch):
    """Spans of two tiles of 16 keys, so that a short context has all that a long one has."""
    from kvfork.backends.triton import attention_tiles, backend

    def choose(*arguments):
        wide, narrow = attention_tiles.choose_tiles(*arguments)
        return replace(wide, keys=16), replace(narrow, keys=16)

    monkeypatch.setattr(attention_tiles, "SPAN", 32)
    monkeypatch.setattr(backend, "choose_tiles", choose)


@pytest.fixture
def poisoned_memory():
    """Each new tensor is full of NaNs, or of the largest integer."""
    if not torch.cuda.is_available():  # There, this would forbid some of transformers' operators.
        torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
