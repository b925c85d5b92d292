import json
import shutil
from importlib.resources import files

import pytest
from checkpoints import configure
from tiny import END_OF_TURN, EOS, TEMPLATE, reference, save_tiny, tiny_tokenizer
from transformers import AutoTokenizer
from wrappers import build_wrapper

from kvfork import LLM, SamplingParams

HI = [{"role": "user", "content": "hi"}]
OTHER = "{% for m in messages %}é{{ m.content }}\n{% endfor %}>"


def stops_on(llm, token):
    params = SamplingParams(max_tokens=2, logit_bias={token: 100})
    return llm.generate([[5]], params)[0].outputs[0].finish_reason == "stop"


def rendered(llm):
    return llm.tokenizer.decode(llm.branch(HI).token_ids)


def test_it_stops_on_the_tokenizers_eos_too(make_llm, folder):
    configure(folder, "generation_config.json", eos_token_id=END_OF_TURN)
    for llm in (make_llm(folder), make_llm(reference(str(folder)), tokenizer=tiny_tokenizer())):
        assert [stops_on(llm, token) for token in (EOS, END_OF_TURN, 3)] == [True, True, False]


def test_eos_ids_only_under_text_config(make_llm, tmp_path):
    model = build_wrapper("mistral3", eos_token_id=[7, 9])
    model.generation_config.eos_token_id = None
    model.save_pretrained(tmp_path)
    for llm in (make_llm(tmp_path), make_llm(model)):
        assert [stops_on(llm, token) for token in (7, 8, 9)] == [True, False, True]


def test_a_tokenizer_from_another_folder(make_llm, tmp_path, folder):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = OTHER
    tokenizer.save_pretrained(tmp_path / "other")
    (folder / "tokenizer.json").write_text("The model's own is not read.")
    assert rendered(make_llm(folder, tokenizer=tmp_path / "other")) == "éhi\n>"
    with pytest.raises(ValueError, match=r"tokenizer .* has no tokenizer\.json"):
        LLM(folder, str(tmp_path))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("template.jinja", OTHER.encode()),
        ("windows.txt", OTHER.replace("\n", "\r\n").encode("utf-8-sig")),
        ("chat_template.json", json.dumps({"chat_template": OTHER}).encode()),
    ],
)
def test_a_chat_template_from_a_file(make_llm, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    for path in (tmp_path / name, str(tmp_path / name)):
        assert rendered(make_llm(chat_template=path)) == "éhi\n>"


def test_a_chat_template_leaves_the_users_tokenizer_as_it_was(make_llm):
    tokenizer = tiny_tokenizer()
    assert rendered(make_llm(tokenizer=tokenizer, chat_template=OTHER)) == "éhi\n>"
    assert tokenizer.chat_template == TEMPLATE


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jinja", b"", "does not hold"),
        ("a.jinja", OTHER.encode("utf-16"), "not UTF-8"),
        ("a.jinja", b"\n{% for %}", "line 2"),
        ("a.json", b'{"a": {"b": "{{"}}', "does not hold"),
        ("a.json", OTHER.encode(), "cannot read"),
    ],
)
def test_a_file_that_is_no_chat_template(tiny_model, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        LLM(tiny_model, chat_template=tmp_path / name)


def test_a_chat_template_needs_a_tokenizer(tiny_model):
    with pytest.raises(ValueError, match="chat_template needs a tokenizer"):
        LLM(reference(tiny_model), chat_template=OTHER)


def test_a_template_that_only_the_processor_has(make_llm, folder):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": OTHER}))
    assert rendered(make_llm(folder)) == "éhi\n>"


def test_a_byte_level_tokenizer_that_calls_itself_llamas(make_llm, folder):
    """As in DeepSeek-R1's distillations, which older transformers read as SentencePiece."""
    configure(folder, "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    text = "a b\né"
    assert make_llm(folder).branch(text).token_ids == tiny_tokenizer().encode(text)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["alone", "beside tokenizer.json", "loaded"])
def test_tekken_gives_the_tokens_of_mistral_common(make_llm, tmp_path, form):
    tekken = json.loads((files("mistral_common") / "data/tekken_240718.json").read_bytes())
    tekken["config"]["default_vocab_size"] = 3000
    tekken["vocab"] = tekken["vocab"][:2000]
    save_tiny(tmp_path, "mistral", tokenizer=False, vocab_size=3000, sliding_window=None)
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert type(theirs).__name__ == "MistralCommonBackend"
    if form == "beside tokenizer.json":
        make_llm(tmp_path).tokenizer.save_pretrained(tmp_path / "converted")
        shutil.copytree(tmp_path / "converted", tmp_path, dirs_exist_ok=True)
    llm = make_llm(tmp_path, tokenizer=theirs if form == "loaded" else None)
    text = "It's the 12 cafés,\n\nisn't it?"
    assert llm.branch(text).token_ids == theirs.encode(text)
    assert llm.branch(HI).token_ids == theirs.apply_chat_template(HI)["input_ids"]
    assert stops_on(llm, theirs.eos_token_id)
    assert llm.chat(HI, SamplingParams(max_tokens=20, seed=0))[0].outputs[0].text
