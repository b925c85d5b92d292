"""GGUF files that must not run, and the causes that are named."""

import random
import struct
import tracemalloc

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf_files import converted

from kvfork import LLM
from kvfork.loading.gguf.source import GgufFile

HUGE = 1 << 62
EMBEDDING = b"token_embd.weight"  # After it: 4 bytes for its axes, 16 of sizes, 4 of type, 8 more.


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    return converted().retype(lambda _: "Q8_0").write(path).read_bytes()


def put(data, after, skip, form, *values):
    changed = bytearray(data)
    struct.pack_into(form, changed, data.index(after) + len(after) + skip, *values)
    return changed


DAMAGE = {
    "starts with b''": lambda data: b"",
    "starts with b'<!DO'": lambda data: b"<!DOCTYPE html>",
    "Git LFS pointer": lambda data: b"version https://git-lfs",
    "big-endian": lambda data: put(data, b"GGUF", 0, ">I", 3),
    "version 9": lambda data: put(data, b"GGUF", 0, "<I", 9),
    "cut off or damaged: its header": lambda data: data[:2000],
    "cut off: its tensors need .* end in output.weight": lambda data: data[:-100],
    "the last tensor, rope_freqs.weight in F32, ends": lambda data: data + bytes(64),
    "claims 4,611,686,018,427,387,904 tensors": lambda data: put(data, b"GGUF", 4, "<Q", HUGE),
    "claims 4,611,686,018,427,387,904 settings": lambda data: put(data, b"GGUF", 12, "<Q", HUGE),
    "items in a list": lambda data: put(data, b"ggml.tokens", 8, "<Q", HUGE),
    "goes past its": lambda data: put(data, b"ggml.tokens", 16, "<Q", 2**64 - 8),
    "list of lists": lambda data: put(data, b"ggml.tokens", 4, "<I", 9),
    "an empty one": lambda data: put(data, EMBEDDING, 4, "<Q", 0),
    "rows of 65 values in Q8_0": lambda data: put(data, EMBEDDING, 4, "<Q", 65),
    "token_embd.weight in Q8_0 ends at": lambda data: put(data, EMBEDDING, 4, "<QQ", HUGE, HUGE),
    "token_embd.weight in Q4_0 ends at": lambda data: put(data, EMBEDDING, 20, "<I", Type.Q4_0),
    "the header ends at": lambda data: put(data, EMBEDDING, 24, "<Q", 2**64 - 32),
    "type IQ1_S, .* use a Q4_K_M": lambda data: put(data, EMBEDDING, 20, "<I", Type.IQ1_S),
    "type number 999": lambda data: put(data, EMBEDDING, 20, "<I", 999),
    "two tensors named": lambda data: data.replace(b"blk.1.attn_q.", b"blk.0.attn_q."),
    "Duplicate tokenizer.ggml.eos": lambda data: data.replace(b"ggml.bos_", b"ggml.eos_"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named_and_takes_no_memory(data, cause, tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(DAMAGE[cause](data))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"cannot read .*model.gguf: .*{cause}"):
            LLM(path)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_a_header_with_random_damage_is_read_or_refused(data, tmp_path):
    path, rng, refused = tmp_path / "model.gguf", random.Random(0), 0
    for _ in range(200):
        changed = bytearray(data)
        changed[rng.randrange(data.index(b"rope_freqs") + 40)] = rng.choice([0, 1, 9, 127, 255])
        path.write_bytes(changed)
        try:
            GgufFile(str(path), None).tokenizer()
        except ValueError:
            refused += 1
    assert 100 < refused < 200


SETTINGS = [
    ("llama.attention.max_alibi_bias", 8.0, "it sets llama.attention.max_alibi_bias"),
    ("prism.rotation", True, "it sets prism.rotation"),
    ("tokenizer.ggml.banned_tokens", [3], "it sets tokenizer.ggml.banned_tokens"),
    ("general.type", "adapter", "general.type 'adapter' is not supported"),
    ("llama.expert_count", 8, "llama.expert_count 8 is not supported"),
    ("llama.attention.causal", False, "llama.attention.causal False is not supported"),
    ("llama.rope.scaling.type", "ntk", "llama.rope.scaling.type 'ntk' is not supported"),
    ("llama.rope.scaling.attn_factor", 2.0, "attn_factor 2.0 is not supported"),
    ("llama.rope.freq_base", float("nan"), "llama.rope.freq_base must be finite"),
    ("llama.block_count", 1 << 30, "it claims 1073741824 layers"),
    ("llama.block_count", 1, "it has a tensor blk.1.attn_k.weight"),
    ("llama.block_count", 3, "it has no tensor blk.2.attn_norm.weight"),
    ("llama.block_count", "two", "llama.block_count must be of type int"),
    ("llama.attention.head_count", 0, "head_count must be at least 1"),
    ("llama.attention.head_count", [4, 2], "head_count must be one positive size"),
    ("llama.feed_forward_length", 1 << 30, r"blk.0.ffn_gate.weight has shape \(96, 64\)"),
    ("tokenizer.ggml.eos_token_id", 320, "eos_token_id must be at most 319"),
    ("tokenizer.ggml.token_type", [1], "token_type must list 320 values"),
    ("tokenizer.ggml.merges", ["a z"], "merges makes 'az'"),
    ("tokenizer.ggml.pre", "novel", "tokenizer.ggml.pre 'novel' .* as tokenizer"),
    ("tokenizer.ggml.model", "bert", "tokenizer.ggml.model 'bert'"),
]


@pytest.mark.parametrize(("name", "value", "cause"), SETTINGS)
def test_a_setting_that_is_not_understood_is_named(name, value, cause, tmp_path):
    file = converted()
    file.settings[name] = value
    with pytest.raises(ValueError, match=cause):
        LLM(file.write(tmp_path / "model.gguf"))


def test_other_architectures_and_tensors_are_named(tmp_path):
    file, path = converted(), tmp_path / "model.gguf"
    file.tensors["blk.0.attn_q.scale"] = np.float32([2])
    with pytest.raises(ValueError, match=r"it has a tensor blk\.0\.attn_q\.scale"):
        LLM(file.write(path))
    path.write_bytes(path.read_bytes().replace(b"llama", b"mamba"))
    with pytest.raises(ValueError, match=r"architecture, 'mamba', .* use the model's safetensors"):
        LLM(path)
