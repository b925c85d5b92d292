import random

import pytest
import tokenizers
from tiny import BOS, VOCAB, prompt_of, save_tiny, tiny_tokenizer
from tokenizers import decoders, models, normalizers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

from kvfork import Output, Result, SamplingParams
from kvfork.backends.runner import Runner
from kvfork.text.incremental import Detokenizer, continue_text
from kvfork.text.tokenizer import Tokenizer


@pytest.fixture
def say(make_llm, monkeypatch):
    """Streams a given text as if the model had drawn it; returns the deltas and the output."""
    llm, run = make_llm(), Runner.launch

    def say(text, **params):
        script = llm.tokenizer.encode(text, add_special_tokens=False)

        def scripted(self, step):
            launched = run(self, step)
            launched.results[0][:, 0, 0] = script[step.batch.positions()[-1]]
            return launched

        monkeypatch.setattr(Runner, "launch", scripted)
        params = SamplingParams(max_tokens=len(script), **params)
        deltas, [result] = list(llm.stream([BOS], params)), llm.generate([[BOS]], params)
        output = result.outputs[0]
        assert "".join(delta.text for delta in deltas) == output.text
        assert [token for delta in deltas for token in delta.token_ids] == output.token_ids
        assert [d.finish_reason for d in deltas] == [None] * (len(deltas) - 1) + [
            output.finish_reason
        ]
        return deltas, output

    return say


@pytest.mark.parametrize(
    ("stop", "text", "reason", "tokens"),
    [
        (["bcd"], "xa", "bcd", 3),  # Spans tokens.
        (["abc"], "x", "abc", 3),  # Ends inside one.
        (["abcde", "bc"], "xa", "bc", 3),  # The first to end wins.
        ("日", "xabcdef", "日", 7),
        (["abx", "日本!"], "xabcdef日本", None, 10),  # What was held back comes at the end.
    ],
)
def test_stop_strings(say, stop, text, reason, tokens):
    _, output = say("xabcdef日本", stop=stop)
    assert (output.text, output.stop_reason, len(output.token_ids)) == (text, reason, tokens)
    _, output = say("xabcdef日本", stop=stop, include_stop_str_in_output=True)
    assert output.text == text + (reason or "")


@pytest.mark.parametrize("skip_special", [True, False])
def test_text_decoded_at_the_end_is_the_text_that_is_streamed(make_llm, skip_special):
    tokenizer, rng = make_llm().client.tokenizer, random.Random(0)
    broken = tokenizer.encode("é日👩 a", start=False)
    for _ in range(3000):
        known = rng.choice([broken, [*broken, BOS], range(tokenizer.vocab)])
        before, tokens = (rng.choices(known, k=rng.randint(1, most)) for most in (12, 60))
        one = Detokenizer(tokenizer, before, skip_special)
        assert one.whole(tokens) == "".join([*map(one.push, tokens), one.flush()]), (before, tokens)


def test_stop_strings_wait_for_min_tokens(say):
    assert say("x.y.z.", stop=".", min_tokens=3)[1].text == "x.y"


def test_split_characters_stream_whole(say):
    deltas, output = say("a👩‍🔬 日本é")
    assert output.text == "a👩‍🔬 日本é"
    assert len(deltas) > len(output.text)


@pytest.mark.parametrize("seed", range(30))
def test_any_tokens_decode_as_the_tokenizer_does(seed):
    tokenizer, tokens = (
        Tokenizer(tiny_tokenizer(), VOCAB),
        random.Random(seed).choices(range(VOCAB), k=80),
    )
    text = continue_text(tokenizer, [BOS], tokens)
    assert text == tokenizer.hf.decode(tokens, skip_special_tokens=True)


def test_sentencepiece_keeps_its_leading_spaces_and_byte_fallback():
    words = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = models.BPE({w: i for i, w in enumerate(words)}, [("▁", "a")], byte_fallback=True)
    fast = tokenizers.Tokenizer(model)
    fast.normalizer = normalizers.Replace(" ", "▁")
    fast.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer = Tokenizer(PreTrainedTokenizerFast(tokenizer_object=fast), len(words))
    for before in (" a", " a日本", "é😀"):
        for text in (" a a  a a a a 日本語😀é a", "日本語😀é a"):
            detokenizer, found = Detokenizer(tokenizer, tokenizer.encode(before, start=False)), ""
            for token in tokenizer.encode(text, start=False):
                found += detokenizer.push(token)
                assert text.startswith(found)
            assert found == text


def test_chat_has_one_bos_and_takes_the_templates_options(make_llm):
    llm, params = make_llm(), SamplingParams(max_tokens=1)
    hi = [{"role": "user", "content": "hi"}]

    def prompt(messages, **options):
        [result] = llm.chat(messages, params, **options)
        return llm.tokenizer.decode(result.prompt_token_ids)

    assert prompt(hi) == prompt([hi]) == "<s>user:\nhi<end>\n\nassistant:\n"
    assert prompt(hi, chat_template_kwargs={"greeting": "yo "}).startswith("<s>yo user")
    tools = [{"type": "function", "function": {"name": "add"}}]
    assert prompt(hi, tools=tools).startswith("<s>tools: add\n")
    begun = [*hi, {"role": "assistant", "content": "Well"}]
    assert prompt(begun, continue_final_message=True).endswith("assistant:\nWell")
    assert llm.generate("hi", params)[0].prompt_token_ids.count(BOS) == 1
    for bad in ("hi", [hi, []], [hi, [{"content": "hi"}]], [{"role": "user"}]):
        with pytest.raises((TypeError, ValueError), match="conversation"):
            llm.chat(bad, params)


def test_a_model_with_no_tokenizer_takes_token_ids(make_llm, tmp_path):
    llm = make_llm(save_tiny(tmp_path, tokenizer=False))
    [result] = llm.generate([prompt_of(5)], SamplingParams(max_tokens=3, ignore_eos=True))
    assert (result.outputs[0].text, len(result.outputs[0].token_ids)) == ("", 3)
    with pytest.raises(ValueError, match="no tokenizer"):
        llm.generate("text")


def test_votes_take_each_outputs_last_match():
    texts = ["is 3, no: is 4", "is 5", "unsure", "is 5.", "so 4", "is  5"]
    fields = {"token_ids": [], "token_logprobs": [], "top_logprobs": [], "finish_reason": "stop"}
    outputs = [Output(index=i, text=text, **fields) for i, text in enumerate(texts)]
    result = Result(prompt_token_ids=[], outputs=outputs, memory={})
    assert list(result.vote(r"is( +\d)|so (\d)").items()) == [("5", 3), ("4", 2)]
    assert result.vote(r"\d*") == {"5": 3, "4": 2}
    with pytest.raises(ValueError, match="regular expression"):
        result.vote("(")


@pytest.fixture
def llama_tokenizer():
    letters = ["▁", *"abgiklnw", "in", "ing", "▁ing"]
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    merges = [("i", "n"), ("in", "g"), ("▁", "ing")]
    return LlamaTokenizer(vocab={word: i for i, word in enumerate(words)}, merges=merges)


def test_appended_text_gains_no_space(make_llm, llama_tokenizer):
    llm = make_llm(tokenizer=llama_tokenizer)
    branch = llm.branch("walk")
    for text in ("ing", ".", "\n", " ing"):
        branch.append(text)
    assert branch.text == "walking.\n ing"
    [[joined, spaced]] = llm.score([branch], ["ing", " ing"])
    assert joined != spaced


def test_a_cut_character_spoils_no_other(make_llm, llama_tokenizer):
    branch = make_llm(tokenizer=llama_tokenizer).branch("a")
    branch.append("你好吗")
    branch.rewind(1)
    assert (branch.text, branch.completion_text) == ("a你好\ufffd", "你好\ufffd")


def test_a_stop_string_may_spell_a_special_token(say):
    _, output = say("x<end>yz", stop="<end>", ignore_eos=True)
    assert (output.text, output.stop_reason, len(output.token_ids)) == ("x", "<end>", 2)
