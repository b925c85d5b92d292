"""`kvfork grade`, from files to what it prints and writes."""

import json
from html.parser import HTMLParser
from pathlib import Path

import pytest

from kvfork.frontends.batch.parquet import write_parquet
from kvfork.frontends.cli import main

RELEASES = Path(__file__).parents[1] / "release" / "data"


def sample(text, logprobs=(-1.0,), reason="stop", **more):
    logprobs = list(logprobs)
    fields = {"text": text, "token_logprobs": logprobs, "cumulative_logprob": sum(logprobs)}
    return fields | {"finish_reason": reason, "stop_reason": None, "top_logprobs": []} | more


def row(answer, *samples, job=(), **fields):
    outputs = [sample(one) if isinstance(one, str) else one for one in samples]
    given = {"question": "How many?", "answer": answer} | fields
    return {"format_version": 1, "row": 0, "job": dict(job), "input": given, "outputs": outputs}


def lines(*rows):
    return "".join(json.dumps(one) + "\n" for one in rows)


@pytest.fixture
def grade(tmp_path, monkeypatch, capsys):
    """Of a file, or of its text. Gives the figures, or else whatever was printed."""
    monkeypatch.chdir(tmp_path)

    def run(source, *flags, status=0, as_json=True):
        if isinstance(source, str):
            Path("samples.jsonl").write_text(source)
            source = "samples.jsonl"
        words = ["grade", str(source), "--answer-field", "answer", *flags] + ["--json"] * as_json
        assert main(words) == status
        out, err = capsys.readouterr()
        return json.loads(out) if as_json and not status else out + err

    return run


GSM8K = lines(
    row("So 2.\n#### 1,000", "It is 1000.", "#### $1,000", sample("7", [-0.1]), "No idea."),
    row(18.0, sample("So 18", reason="length"), "3", "3", sample("18", reason="pruned")),
    {"format_version": 1, "row": 2, "job": {}, "input": "{", "error": "line 3 is broken"},
)


def test_the_figures_and_the_counts(grade):
    figures = grade(GSM8K)
    assert figures["pass@k"] == pytest.approx({"1": 1 / 4, "2": 5 / 12, "4": 1 / 2})
    assert figures["maj@k"] == pytest.approx({"1": 1 / 4, "2": 1 / 3, "4": 1 / 2})
    assert figures["best@k"] == pytest.approx({"1": 1 / 4, "2": 1 / 4, "4": 0})
    low, high = figures["intervals"]["maj@k"]["2"]
    assert 0 < low < 1 / 3 < high < 1
    counts = figures["counts"]
    assert (counts["cut_off"], counts["no_answer"], counts["rows_with_error"]) == (2, 1, 1)
    assert [hard["reference"] for hard in figures["hardest"]] == ["18", "1,000"]
    assert grade(GSM8K, "--cut-off")["maj@k"]["4"] == 0.75
    assert "41.7% (" in grade(GSM8K, as_json=False)


def test_parquet_gives_the_same_and_reasoning_is_not_graded(grade):
    thought = {"role": "assistant", "reasoning_content": "5"}
    samples = [sample("<think>5", message=thought | {"content": text}) for text in (None, "6", "5")]
    text = GSM8K + lines(row("5", *samples, "5"))
    with Path("samples.parquet").open("wb") as file:
        write_parquet(text.encode().splitlines(), file)
    figures = grade(text)
    assert grade(Path("samples.parquet")) == figures
    assert (figures["counts"]["right"], figures["counts"]["no_answer"]) == (4, 2)


@pytest.mark.parametrize("release", ["d6d826a", "f0aa05d"])
def test_the_files_of_each_release(grade, release):
    for name in "jsonl", "csv", "parquet":
        path = RELEASES / release / f"job.{name}.jsonl"
        written = [json.loads(line) for line in path.read_text().splitlines()]
        for line in written:
            if "outputs" in line:
                line["input"]["answer"] = line["outputs"][0]["text"] or "none"
        as_it_is = grade(path, "--answer-field=prompt", "--compare=exact")
        assert as_it_is["pass@k"] == {"1": 0, "2": 0}
        assert as_it_is["counts"]["rows_with_error"] == sum("error" in line for line in written)
        firsts = [line["outputs"][0]["text"] for line in written if "outputs" in line]
        figures = grade(lines(*written), "--compare=exact", "--cut-off")
        assert figures["counts"]["right"] == sum(map(bool, firsts)) > 0


def test_best_of_ranks_by_the_mean_logprob_or_the_sum(grade):
    text = lines(row(1, sample("1", [-0.5] * 4), sample("2", [-1.0])))
    assert [grade(text, *flags)["best@k"]["2"] for flags in ((), ["--rank=sum"])] == [1, 0]


def test_a_pattern_a_function_and_a_field_within_a_field(grade):
    Path("judge.py").write_text("def same(one, other): return one.lower() == other.lower()")
    text = lines(row({"truth": ["B"]}, "Not (A) but (B), 1", "(b)", "(C)"))
    flags = "--answer-field=answer.truth", r"--pattern=\((\w)\)"
    assert grade(text, *flags, "--compare=exact")["counts"]["right"] == 1
    assert grade(text, *flags, "--compare=judge:same")["maj@k"]["3"] == 1


@pytest.mark.parametrize(
    ("text", "warning", "ks"),
    [
        (lines(row(1, "1", "1", job={"confidence": 0.9})), "--confidence", ["1", "2"]),
        (lines(row(1, "1", job={"best_of": 4})), "--best-of 4", ["1"]),
        (lines(row(1, *"11111"), row(1, *"111")), "from 3 to 5 samples", ["1", "2"]),
        (lines(row(1, *"111")) + lines(row(1, "1"))[:40], "unfinished", ["1", "2", "3"]),
        (lines(row(None, "1"), row(1, "1")), "no 'answer' are left out: 1", ["1"]),
        (lines(row(1, "1"), row(1, "1", job={"seed": 1})), "several jobs", ["1"]),
        (lines(row([1, 2], "[1, 2]")), "is a list", ["1"]),
        (lines(row(1, {"text": "1"})), "no best@k", ["1"]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_weakens_the_figures_is_said(grade, text, warning, ks):
    figures = grade(text)
    [said] = figures["warnings"]
    assert warning in said
    assert figures["pass@k"] == dict.fromkeys(ks, 1)


@pytest.mark.parametrize(
    ("text", "flag", "cause"),
    [
        (GSM8K, "--answer-field=anser", "'answer'?). Give --answer-field one of 'question', 'a"),
        (GSM8K, "--compare=maths", "(did you mean 'math'?)"),
        (GSM8K, "--compare=json:lods", "json has no function 'lods' (did you mean"),
        (GSM8K, "--compare=none.py:same", "none.py, which does not exist"),
        (GSM8K, "--pattern=(", "no regular expression"),
        (GSM8K, "--timeout=0", "--timeout must be greater than 0"),
        (GSM8K, "--html=samples.jsonl", "would write over the samples"),
        (GSM8K, "--html=no/page.html", "no is no folder"),
        (GSM8K[:40] + "\n" + GSM8K, "--html=page.html", "line 1 is not valid JSON"),
        (GSM8K.splitlines()[2], "--html=page.html", "every row has an error"),
        ("", "--html=page.html", "no whole row"),
        (lines({"custom_id": "a", "response": {}}), "--cut-off", "OpenAI's format"),
        (lines({"question": "?", "answer": "1"}), "--cut-off", 'no "outputs"'),
        (lines(row(1, "1") | {"format_version": 2}), "--cut-off", "format_version 2"),
        (GSM8K[:-2] + ",}", "--cut-off", "line 3 is not valid JSON"),
        (lines(row(1, sample("1", reason="done"))), "--cut-off", "finish_reason is 'done'"),
        (lines(row(1, {})), "--cut-off", "it lacks 'text'"),
        (lines(row({"truth": 1}, "1")), "--cut-off", "as in answer.truth"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_a_refusal_names_its_cause_and_writes_nothing(grade, text, flag, cause):
    assert cause in grade(text, flag, status=1)
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("samples.jsonl", text)]


def test_a_models_text_stays_text(grade):
    class Page(HTMLParser):
        tags, text = frozenset(), ""

        def handle_starttag(self, tag, _):
            self.tags |= {tag}

        def handle_data(self, data):
            self.text += data

    markup = "</pre><script>alert(1)</script><img src=x>{{ 7 * 7 }}"
    text = f"{markup}\x1b[2J\ud800"
    file = lines(row(text + "!", text, job={"model": text}, question=text))
    grade(file, "--compare=exact", "--html=page.html")
    page = Page()
    page.feed(Path("page.html").read_text())
    assert "svg" in page.tags
    assert not page.tags & {"script", "img", "link"}
    assert page.text.count(markup) == 6
    failed = lines({"error": text})
    assert r"\x1b[2J\ud800" in grade(failed, status=1)
