import json
import re
import subprocess
import sys

import pytest
from tiny import END_OF_TURN, save_tiny

from kvfork import SamplingParams, cow_memory_simulator
from kvfork.frontends.cli import main
from kvfork.frontends.cli.terminal import printable


@pytest.fixture
def run(capsys):
    def run(*arguments):
        capsys.readouterr()
        try:
            status = main(list(arguments))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_the_main_job(run):
    status, out, _ = run(
        "sample", "Name a use for a brick.", "--n=8", "--seed=0", "--max-tokens=12"
    )
    assert status == 0
    assert re.findall(r"^\[(\d)\] ", out, re.MULTILINE) == list("01234567")
    assert "brick" in out
    assert re.search(
        r"blocks +\d+ used, against \d+ .*\ncopies +7\nspeed .*\nbackend +native-", out
    )


def test_sample_as_json_is_the_librarys_result(run, make_llm, tiny_model):
    _, out, _ = run(
        "sample", "hi", "--model", tiny_model, "--n=3", "--seed=0", "--vote=[a-h]", "--json"
    )
    params = SamplingParams(n=3, seed=0, max_tokens=128)
    [result], report = make_llm().chat([{"role": "user", "content": "hi"}], params), json.loads(out)
    assert [o["token_ids"] for o in report["outputs"]] == [o.token_ids for o in result.outputs]
    assert (report["memory"], report["votes"]) == (result.memory, result.vote("[a-h]"))


def test_the_flags_of_loading(run, tiny_model, tmp_path):
    model = save_tiny(tmp_path, tokenizer=False)
    flags = [
        "--tokenizer",
        tiny_model,
        "--chat-template",
        "<end>{{ messages[0].content }}",
        "--max-model-len=7",
    ]
    _, out, _ = run("sample", "hi", "--model", model, *flags, "--max-tokens=4", "--json")
    assert json.loads(out)["prompt_token_ids"][:-2] == [END_OF_TURN]
    assert "context holds 7" in run("sample", "hi", "--model", model, *flags)[2]


def test_beams_votes_and_control_characters(run, tiny_model, make_llm):
    _, out, _ = run("sample", "hi", "--model", tiny_model, "--beam-width=3", "--max-tokens=4")
    assert out.count("score -") == 3
    [escape] = make_llm().tokenizer.encode("\x1b", add_special_tokens=False)
    command = ["sample", "hi", "--model", tiny_model, f"--logit-bias={escape}=99", "--vote", "-?."]
    assert "0 of 1 samples answered; 1 had no vote" in run(*command)[1]
    assert json.loads(run(*command, "--json", "--stop", "-x")[1])["cut_off"] == 1
    _, out, _ = run(*command, "--cut-off")
    assert "\x1b" not in out
    assert "1  \\x1b" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hi", "--model", "/no/such/folder"], "/no/such/folder"),
        (["hi", "--revision", "v1"], "revision is for a hub id"),
        (["hi", "--chat-template", "absent.jinja"], "absent.jinja"),
        ([""], "prompt is empty"),
        (["--token-ids", "5,320"], "token id 320"),
        (["hi", "--n", "0"], "n must be"),
        (["hi", "--n", "many"], "--n"),
        (["hi", "--top-p", "2"], "top_p"),
        (["hi", "--kv-memory", "lots"], "kv_memory"),
        (["hi", "--num-blocks", "1"], "pool holds 16"),
        (["hi", "--system", "a", "--raw"], "--system needs"),
        (["hi", "--stream", "--beam-width", "2"], "--stream does not go"),
        (["hi", "--vote", "("], "vote"),
        (["hi", "--vote", "--json"], "--vote=VALUE"),
        (["hi", "--cut-off"], "needs --vote"),
        (["hi", "--stream", "--compare=math"], "needs --vote"),
        (["hi", "--beam-width", "2", "--top-k", "3"], "--top-k does not go with"),
        (["hi", "--length-penalty", "2"], "needs --beam-width"),
    ],
)
def test_errors_are_one_line(run, tiny_model, arguments, message):
    status, out, err = run("sample", "--model", tiny_model, *arguments)
    assert status
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_simulate(run):
    arguments = [
        "simulate",
        "--prompt-length",
        "100",
        "--gen-lengths",
        "20,30,10",
        "--block-size=16",
    ]
    assert json.loads(run(*arguments, "--json")[1]) == cow_memory_simulator(
        100, 3, [20, 30, 10], 16
    )
    out = run(*arguments)[1]
    assert set(map(int, re.findall(r"\[(\d+)\]", out))) == set(range(12))
    assert out.count("copy of [6]") == 2
    status, _, err = run(*arguments, "--num-sequences=2")
    assert (status, "num_sequences" in err) == (1, True)


def test_help_and_simulate_do_not_import_torch():
    program = (
        "import sys, kvfork.frontends.cli;"
        "kvfork.frontends.cli.main(['simulate', '--prompt-length=1', '--gen-lengths=1']);"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0


def test_a_system_message_and_streaming(run, make_llm, tiny_model):
    command = ["sample", "hi", "--model", tiny_model, "--system=be brief", "--n=3", "--seed=1"]
    command += ["--max-tokens=20", "--stream", "--vote=[a-h]"]
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hi"}]
    [result] = make_llm().chat(messages, SamplingParams(n=3, seed=1, max_tokens=20))
    *deltas, report = map(json.loads, run(*command, "--json")[1].splitlines())
    texts = ["".join(one["text"] for one in deltas if one["index"] == i) for i in range(3)]
    assert (texts, report["votes"]) == ([o.text for o in result.outputs], result.vote("[a-h]"))
    shown = (f"[{i}]\n{text}".replace("\n", "\n    ") + "\n\n" for i, text in enumerate(texts))
    assert run(*command)[1].startswith(printable("".join(shown)) + "votes")


def test_a_vote_stops_when_it_is_sure(run, tiny_model):
    flags = ["--model", tiny_model, "--choice=a", "--vote=a", "--confidence=0.95", "--json"]
    assert json.loads(run("sample", "hi", *flags)[1])["votes"] == {"a": 4}
    weighted = ["--model", tiny_model, "--choice=a", "--compare=exact", "--weight=confidence"]
    for more in ["--confidence=0.95"], ["--n=4", "--stream", "--vote=a"]:
        assert "4 of 4 samples answered" in run("sample", "hi", *weighted, *more)[1]


def test_a_misspelling_gets_its_near_match(run, tiny_model):
    assert "did you mean 'sample'" in run("smaple")[2]
    assert "did you mean '--temperature'" in run("sample", "hi", "--temprature=1")[2]
    assert f"did you mean '{tiny_model}'" in run("sample", "hi", "--model", tiny_model + "x")[2]


def test_a_job_runs_where_there_is_no_fcntl(tiny_model, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n')
    program = "import sys; sys.modules['fcntl'] = None; import kvfork.__main__"
    arguments = ["batch", "in.jsonl", "out.jsonl", "--model", tiny_model, "--max-tokens=1"]
    subprocess.run([sys.executable, "-c", program, *arguments], cwd=tmp_path, check=True)
    assert "outputs" in json.loads((tmp_path / "out.jsonl").read_text())


def test_drafts_are_summed_up_and_change_no_sample(run, tiny_model):
    command = "sample", "hi", "--model", tiny_model, "--seed=0", "--regex=(ijklmnop|qrstuvwx){2}"
    plain, drafted, bare = (
        json.loads(run(*command, "--json", *flags)[1])
        for flags in (["--no-speculate"], ["--speculate", "True"], ["--speculate", "--prediction="])
    )
    assert plain["outputs"] == drafted["outputs"] == bare["outputs"]
    assert plain["tokens_drafted"] == 0
    assert bare["tokens_accepted"] == drafted["tokens_accepted"] > 10
    summary = f"drafts   {drafted['tokens_accepted']} tokens kept of {drafted['tokens_drafted']}\n"
    assert run(*command, "--speculate=true")[1].endswith(summary)
    assert "auto, true or false" in run(*command, "--speculate=often")[2]
