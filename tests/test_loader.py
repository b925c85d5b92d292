import subprocess
import sys

import pytest

from kvfork import LLM


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dtype", "int8"), ("device", "moon"), ("backend", "fast"), ("threads", 0),
        ("block_size", 0), ("kv_memory", "1kB"), ("num_blocks", 0), ("num_blocks", 2**31),
        ("max_batch_tokens", 0),
        ("share", "no"), ("tokenizer", 3), ("tokenizer", "/no/folder"), ("revision", "main"),
        ("revision", 3), ("max_model_len", 0), ("max_model_len", "8"), ("chat_template", 3),
        ("chat_template", "absent.jinja"), ("chat_template", "{% if %}"), ("chat_template", ""),
    ],
)  # fmt: skip
def test_bad_engine_arguments_are_named(tiny_model, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        LLM(tiny_model, **{name: value})


@pytest.mark.slow
def test_the_native_decoder_loads_without_transformers_model_code(tiny_model):
    """Importing it would raise the process's peak memory."""
    code = (
        f"import sys, kvfork; kvfork.LLM({tiny_model!r}, num_blocks=4);"
        "print({'peft', 'kvfork.loading.weights.live', 'transformers.modeling_utils'}"
        " & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
