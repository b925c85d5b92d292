"""Tokenizers from GGUF files. scripts/check_gguf.py tries real vocabularies too."""

import json

import pytest
from gguf_files import converted
from tiny import EOS, TEMPLATE, VOCAB, tiny_tokenizer
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer, LlamaTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.tokenization_utils_base import generate_merges

from kvfork import BeamSearchParams, SamplingParams
from kvfork.loading.gguf.source import GgufFile

TEXTS = ["abc def  gh<end>\n\n a", "It's 12345 o'CLOCK,  naïve e\u0301 世界 नमस्ते!\r\n\t x ", ""]


def with_vocabulary(folder, more=(), **settings):
    file = converted(**dict(more))
    file.settings |= {f"tokenizer.ggml.{name}": value for name, value in settings.items()}
    file.settings = {name: value for name, value in file.settings.items() if value is not None}
    return file.write(folder / "model.gguf")


def assert_same(found, expected, texts=TEXTS):
    for text in texts:
        ids = expected.encode(text)
        assert found.encode(text) == ids
        for skip in (False, True):
            assert found.decode(ids, skip) == expected.decode(ids, skip)


def test_the_tokenizer_and_the_template_come_from_the_file(make_llm, tmp_path):
    path = with_vocabulary(tmp_path)
    llm, expected = make_llm(path, tokenizer=path), tiny_tokenizer()
    assert_same(llm.tokenizer, expected)
    messages = [{"role": "user", "content": "abc"}]
    ids = expected.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert list(llm.branch(messages).token_ids) == ids


def test_smollm2s_is_the_original(smol, tmp_path):
    expected = AutoTokenizer.from_pretrained(smol)
    bpe = json.loads(expected.backend_tokenizer.to_str())["model"]
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
    path = with_vocabulary(
        tmp_path, {"vocab_size": len(tokens)}, pre="smollm", tokens=tokens, add_bos_token=False,
        token_type=[3] * 17 + [1] * (len(tokens) - 17), merges=list(map(" ".join, bpe["merges"])),
    )  # fmt: skip
    assert_same(GgufFile(str(path), None).tokenizer(), expected, [TEXTS[1], "a<|im_end|>b"])


@pytest.mark.parametrize(("pre", "kind"), [("qwen2", Qwen2Tokenizer), ("qwen35", Qwen3_5Tokenizer)])
def test_qwens_split_text_as_in_transformers(pre, kind, tmp_path):
    found = GgufFile(str(with_vocabulary(tmp_path, pre=pre)), None).tokenizer()
    one, other = (
        part.pre_tokenizer.pre_tokenize_str(part.normalizer.normalize_str(TEXTS[1]))
        for part in (found.backend_tokenizer, kind().backend_tokenizer)
    )
    assert one == other


def test_sentencepieces_merges_follow_from_its_scores(tmp_path):
    pieces = ["bc", "ab", "▁a", "▁abc", "de", "▁de", "▁▁", *"▁abcdef"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    path = with_vocabulary(
        tmp_path, model="llama", pre="default", tokens=tokens, merges=None, bos_token_id=None,
        eos_token_id=2, add_bos_token=None, scores=[-float(at) for at in range(len(tokens))],
        token_type=[2, 3, 3] + [6] * 256 + [1] * len(pieces),
    )  # fmt: skip
    ids = {token: at for at, token in enumerate(tokens)}
    expected = LlamaTokenizer(ids, generate_merges(ids), add_bos_token=True)
    assert_same(GgufFile(str(path), None).tokenizer(), expected, ["abc def  ab\n", TEXTS[1]])


@pytest.mark.parametrize(
    ("specials", "ends"),
    [(["<|end|>", "<|eot_id|>", "<|user|>"], {3, 4}), (["<|end|>", "<|return|>", "<x>"], {4})],
)
def test_end_tokens_are_known_by_number_and_by_text(specials, ends, tmp_path):
    tokens = ["<s>", "</s>", "<end>", *specials, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += ["<|im_end|>", "<think>", "[PAD264]"]
    types = [3] * 6 + [1] * 257 + [4, 5]
    path = with_vocabulary(tmp_path, tokens=tokens, token_type=types, merges=["x"], eot_token_id=2)
    assert GgufFile(str(path), None).eos_token_ids() == {EOS, 2, *ends, tokens.index("<|im_end|>")}


def test_added_tokens_stay_whole_and_spare_rows_have_no_text(tmp_path):
    settings = converted().settings
    tokens = [*settings["tokenizer.ggml.tokens"][:-2], "<think>", "[PAD319]"]
    merges, types = settings["tokenizer.ggml.merges"][:-2], [3] * 3 + [1] * 315 + [4, 5]
    path = with_vocabulary(tmp_path, tokens=tokens, token_type=types, merges=merges)
    found = GgufFile(str(path), None).tokenizer()
    assert found.encode("<think><end>") == [0, 318, 2]
    assert found.decode([0, 318, 319, 2], skip_special_tokens=True) == "<think>"


def test_named_templates_and_a_tokenizer_of_the_users(make_llm, tiny_model, tmp_path):
    file = converted()
    file.settings |= {"tokenizer.chat_templates": ["rag"], "tokenizer.chat_template.rag": "{{ 1 }}"}
    llm = make_llm(file.write(tmp_path / "model.gguf"))
    assert llm.tokenizer.chat_template == {"default": TEMPLATE, "rag": "{{ 1 }}"}
    assert_same(
        make_llm(with_vocabulary(tmp_path, pre="x"), tokenizer=tiny_model).tokenizer, llm.tokenizer
    )


def test_an_end_token_of_the_normal_type_is_one_token_and_ends_a_sample(make_llm, tmp_path):
    settings = converted().settings
    tokens = [*settings["tokenizer.ggml.tokens"][:-1], "<end_of_turn>"]
    llm = make_llm(
        with_vocabulary(tmp_path, tokens=tokens, merges=settings["tokenizer.ggml.merges"][:-1])
    )
    assert llm.branch("<end_of_turn>").token_ids == [0, VOCAB - 1]
    [output] = llm.generate("a", SamplingParams(logit_bias={VOCAB - 1: 100}))[0].outputs
    assert (output.token_ids, output.text, output.finish_reason) == ([VOCAB - 1], "", "stop")


def test_suppressed_tokens_are_never_drawn(make_llm, tmp_path):
    llm = make_llm(with_vocabulary(tmp_path, suppress_tokens=[*range(10, VOCAB), 10**6]))
    results = llm.generate("a", SamplingParams(n=9, max_tokens=9, logit_bias={20: 100}))
    results += llm.beam_search("a", BeamSearchParams(max_tokens=5))
    assert max(token for r in results for output in r.outputs for token in output.token_ids) < 10
    beam = results[1].outputs[0]
    assert beam.token_logprobs == pytest.approx(llm.logprobs("a", [beam.token_ids])[0], abs=1e-4)
    with pytest.raises(ValueError, match="suppresses"):
        llm.generate("a", SamplingParams(allowed_token_ids=[20]))
