"""`--prompt-template` and `--system`."""

import pytest
from formats import HI
from tiny import tiny_tokenizer

from kvfork.frontends.batch.rows import read_rows
from kvfork.frontends.batch.template import PromptTemplate

ROW = {"q": "{answer} é", "answer": 4, "Long name": ["é"], "none": None, "blank": " "}
BRIEF = {"role": "system", "content": "be brief"}


def read(source, template=None, system=None):
    rows = read_rows(source, None, template and PromptTemplate.of(template), system)
    return [row.error or row.prompt or row.request["body"] for row in rows]


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (r"\boxed{} \boxed{answer} \frac{q}{q} 2^{3} \{q\} } {", None),
        ('{"a": {"b": 1}} {} {key: value}', None),
        (r'\boxed{{}} {{q}} {{"a": {{"b": 1}}}}', r'\boxed{} {q} {"a": {"b": 1}}'),
        (r'\boxed{{{answer}}} {"a": {answer}}', r'\boxed{4} {"a": 4}'),
        (r"\n{ answer }{long NAME}{blank}", r'\n4["é"] '),
        ("long " * 999, None),
    ],
    ids=range(6),
)
def test_only_fields_are_filled_in_and_only_once(jsonl, template, prompt):
    assert read(jsonl([ROW]), "{q}" + template) == [ROW["q"] + (prompt or template)]


def test_a_row_that_cannot_fill_it_says_why(jsonl):
    for template, cause in (
        ("{q.__class__}", "has {q.__class__}, but the fields are ['q', 'answer'"),
        ("{q[0]}", "write {{q[0]}}"),
        ("{none}", "'none' is null"),
        ("Solve {blank}", "'blank' is empty"),
    ):
        assert cause in read(jsonl([ROW]), template)[0]
    assert read(jsonl([ROW | {"question": ""}]), "{q}{question}") == ["'question' is empty"]
    assert "OpenAI request" in read(jsonl([{"custom_id": "a", "body": {}}]), "{q}")[0]


def test_a_system_message_goes_to_rows_that_have_none(jsonl):
    own = [{"role": "developer", "content": "mine"}, *HI]
    bodies = [{"messages": HI}, {"input": "hi"}, {"input": "hi", "instructions": "mine"}]
    rows = [{"prompt": "hi"}, {"messages": HI}, {"messages": own}]
    rows += [{"custom_id": 0, "body": body} for body in [*bodies, {"prompt": "hi"}]]
    *found, completion, ids = read(jsonl([*rows, {"prompt": [5]}]), system="be brief")
    both = [BRIEF, *HI]
    assert found == [both, both, own, {"messages": both}, {"input": both}, bodies[2]]
    assert ("--system needs a request" in completion, "not token ids" in ids) == (True, True)


def test_they_make_the_prompt_and_are_part_of_the_job(batch, jsonl, tmp_path):
    (file := tmp_path / "template.txt").write_bytes("\ufeffh{q}\r\n".encode())
    source, flags = jsonl([{"q": "i"}]), [f"--prompt-template={file}", "--system=be brief"]
    [line] = batch(source, *flags)[1]
    [plain] = batch(jsonl([{"messages": [BRIEF, *HI]}], "plain"), out="plain.jsonl")[1]
    assert (line["input"], line["outputs"]) == ({"q": "i"}, plain["outputs"])
    assert "system was" in batch(source, "--prompt-template=h{q}", "--system=be long")[2]
    file.write_text("H{q}")
    assert "prompt_template was" in batch(source, *flags)[2]


def test_mistakes_are_named_before_the_model_loads(batch, jsonl, tmp_path):
    source, table = jsonl([{"question": "a", "id": 1}]), tmp_path / "in.csv"
    table.write_text("id,question\n1,a\n")
    for arguments, cause in (
        ([source, "--prompt-template={questoin}"], "['question', 'id'] (did you mean 'question'"),
        ([table, "--prompt-template={questoin}"], "'question'?); the file begins 'id,question'"),
        ([source, "--prompt-template={{question}}"], "names no field"),
        ([source, "--prompt-template=missing.txt"], "'missing.txt' is no file"),
        ([source, "--system=a", "--raw"], "--raw"),
    ):
        status, _, err = batch(*arguments, "--model=/no/model")
        assert (status, cause in err, (tmp_path / "out.jsonl").exists()) == (1, True, False)


def test_a_system_message_needs_a_chat_template(batch, jsonl, tmp_path):
    (tokenizer := tiny_tokenizer()).chat_template = None
    tokenizer.save_pretrained(tmp_path / "base")
    status, _, err = batch(jsonl([{"prompt": "a"}]), "--system=a", f"--tokenizer={tmp_path}/base")
    assert (status, "--system needs a chat template" in err) == (1, True)
