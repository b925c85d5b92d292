"""Finding and comparing answers. math-verify is slow to start, so its tests share one worker."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kvfork.grading.comparison import Answers, compare_from_text, comparison_of
from kvfork.grading.worker import Worker

FOUND = {
    r"First \boxed{1}, then \boxed{\frac{1}{\{2\}}}. Done in 3 steps.": r"\frac{1}{\{2\}}",
    "#### 1. Add\n2 + 2\n#### 1,000\nThat took 3 steps.": "1,000",
    "#### 1. Add them\nShe has 4 left": "4",
    "The answer is **18** dollars for 9 eggs.": "18",
    "The answer is 9 * 2 = 18 dollars.": "18",
    "Answer:\n1. Add 3 and 4 to get 7": "7",
    "The answer is (B).": "(B)",
    "She pays $18 a day, and $1,020.50 in all.": "$1,020.50",
    "It fell from 5 to -3.": "-3",
    "It takes days 5-7": "7",
    "Of 3 roots, the least is $x = 5$.": "x = 5",
    r"In all: \[ 9 \times 2 = 18 \]": "18",
    r"2\sqrt{3}": r"2\sqrt{3}",
    "Answer: 9 eggs are sold at $2, so she makes $18.": "$18",
    "Answer:\n16 eggs are laid. She makes $18.": "$18",
    "9 * 2 = 18\nAnswer: 18 dollars for 9 eggs": "18",
    "ANSWER: 18\nChecked in 2 ways": "18",
    "So the area is 25 m^2.": "25",
    r"The answer is 3\sqrt{13} units.": r"3\sqrt{13}",
    r"So it is 2\pi cm.": r"2\pi",
    "The answer is 1 1/2 cups.": r"1\frac{1}{2}",
    "It takes 1e3 steps.": "1e3",
    "So it is \N{EN DASH}5.": "\N{EN DASH}5",
    "It is CO2, I think.": None,
    "": None,
}
REFERENCES = {
    "She has 2 + 2 = <<2+2=4>>4.\n#### 1,000": "1,000",
    r"So $x = \boxed{\frac12}$, as in step 2.": r"\frac12",
    r"\left( 3, \frac{\pi}{2} \right)": r"\left( 3, \frac{\pi}{2} \right)",
    r"\text{the first one} + 2": r"\text{the first one} + 2",
    "$x^2$": "x^2",
    "Evelyn": "Evelyn",
    "The answer is 5 eggs.": "5",
}
JUDGE = """
import os, time
def same(reference, answer):
    print("it may print")
    if answer == "die":
        os._exit(1)
    if answer == "hang":
        print("hanging", flush=True)
        9**9**9**9
    return {"none": None}.get(answer, reference.lower() == answer.lower())
"""


@pytest.fixture
def judge(tmp_path):
    (tmp_path / "judge.py").write_text(JUDGE)
    return f"{tmp_path}/judge.py:same"


@pytest.fixture(autouse=True)
def with_a_short_limit_only_for_what_never_ends(monkeypatch):
    """So a busy machine fails no test."""
    call = Worker.call

    def limited(self, seconds, *request):
        return call(self, 0.1 if {"hang", "9^{9^{9^9}}"} & {*request} else 600, *request)

    monkeypatch.setattr(Worker, "call", limited)


def workers():
    return {one for one in psutil.Process().children() if "kvfork.grading" in str(one.cmdline())}


def test_where_the_answer_is():
    math = comparison_of("math")
    assert {text: math.find(text) for text in FOUND} == FOUND
    assert {text: math.reference(text) for text in REFERENCES} == REFERENCES
    exact = comparison_of("exact")
    assert [exact.find(text) for text in (" a 1\n", "So\n#### b", " ")] == ["a 1", "b", None]


def test_plain_numbers_are_one_answer_however_spelt_and_need_no_worker():
    before, answers = workers(), Answers(comparison_of("math"))
    spellings = ["1,000", "1000", r"\$1{,}000.00", r"1,\!000", "2000/2", "0.5", r"\dfrac{1}{2}"]
    assert list(map(answers.canonical, spellings)) == ["1,000"] * 5 + ["0.5"] * 2
    others = ["-1000", "0", "0.0000001", "0.0000002", "25%"]
    assert list(map(Answers(comparison_of("math")).canonical, others)) == others
    math = comparison_of("math")
    assert all(math.same(other, r"12.5\%") for other in ("12.5", "1/8", "12.50%"))
    assert not math.same("12.5%", "0.125%")
    assert all(map(math.same, ["1000", "1e-07", "-5"], ["1e3", "0.0000001", "\N{EN DASH}5"]))
    assert math.same("East", r"\text{east}")
    assert not any(map(math.same, ["east", "no", "52_8"], ["seat", "on", "52_{9}"]))
    assert workers() <= before


def test_maths_from_any_thread_runs_no_text_and_ends(tmp_path):
    before, math = workers(), comparison_of("math")
    pairs = {
        ("1/3", "0.333333"): True,
        (r"\frac{\sqrt2}{2}", r"1/\sqrt{2}"): True,
        ("5", "x=5"): True,
        ("1.5", r"1\frac{1}{2}"): True,
        (r"\frac{x^2-1}{x-1}", "x+1"): True,
        ("x+1", "x+2"): False,
        ("1.4", r"\sqrt{2}"): False,
    }
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(math.same, *zip(*pairs, strict=True))) == list(pairs.values())
    [worker] = workers() - before  # It has outlived the thread that started it.

    code = f"open('{tmp_path}/ran','w')"
    assert not any(math.same("1", form % code) for form in ("%s", r"\text{%s}", r"\variable{%s}"))
    assert not (tmp_path / "ran").exists()

    answers = Answers(math)
    seen = [r"\sqrt{4}", "2", "3", "9^{9^{9^9}}", "4", "9^{9^{9^9}}"]
    assert list(map(answers.canonical, seen)) == [seen[0], seen[0], *seen[2:]]
    assert math.timeouts == 1  # Not one for each rival.
    assert not worker.is_running()


def test_sympy_itself_can_run_no_text_in_the_worker(tmp_path):
    script = """
import pathlib, sympy
from kvfork.grading.symbolic import forbid_running_text
from sympy.parsing import parse_expr
def which_run():
    ran, code = pathlib.Path("ran"), "open('ran', 'w').close()"
    for way in sympy.sympify, sympy.Number, parse_expr, lambda text: sympy.lambdify([], text)():
        try:
            way(code)
        except Exception:
            pass
        print(int(ran.exists()), end="")
        ran.unlink(missing_ok=True)
which_run()
forbid_running_text()
which_run()
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed == "1111" + "0000"


def test_a_named_function_has_a_time_limit_and_its_worker_ends_with_it(judge):
    before, comparison = workers(), comparison_of(compare_from_text(judge))
    verdicts = [comparison.same("a", answer) for answer in ("A", "hang", "die", "b")]
    assert (verdicts, comparison.timeouts) == ([True, False, False, False], 2)
    with pytest.raises(ValueError, match=r"judge.py:same\('a', 'none'\) .* True or False"):
        comparison.same("a", "none")
    [worker] = workers() - before
    del comparison
    assert not worker.is_running()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it ends after its call")
def test_a_busy_worker_dies_with_a_parent_that_is_killed(judge):
    script = (
        "from kvfork.grading.comparison import *\n"
        f"comparison_of(compare_from_text({judge!r}), 600).same('a', 'hang')"
    )
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as parent:
        assert b"hanging\n" in parent.stderr
        [worker] = psutil.Process(parent.pid).children()
        parent.kill()
        try:
            parent.communicate(timeout=30)  # The pipe closes when both have gone.
        except subprocess.TimeoutExpired:
            worker.kill()
            raise


def test_a_callable_groups_answers():
    answers = Answers(comparison_of(lambda one, other: one.lower() == other.lower()))
    assert list(map(answers.canonical, "aBAb")) == list("aBaB")
