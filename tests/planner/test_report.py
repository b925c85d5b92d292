import html
import re

import pytest

from kvfork import plan

TRACE = "time,prompt_length,output_length\n0,100,20\n0.1,50,30\n"


@pytest.mark.parametrize(
    "options",
    [
        {"n": 4},
        {"n": [1, 4], "block_size": [8, 16]},
        {"n": 4, "num_blocks": [8, 12], "policy": "cow"},
        {"num_blocks": 1},
    ],
)
@pytest.mark.slow
def test_the_report_leads_with_the_answer_and_needs_nothing_else(tmp_path, options):
    trace, report = tmp_path / "<img src=x onerror=alert(1)>$x$.csv", tmp_path / "plan.html"
    trace.write_text(TRACE)
    result = plan(trace, kv_bytes_per_token=2**20, report=report, **options)
    page = report.read_text("utf-8")
    assert html.unescape(re.search("<h1>(.*)</h1>", page)[1]) == str(result).splitlines()[0]
    assert page.count("<svg") == 4
    assert html.escape(trace.name) in page
    assert not re.search(r'<img|<script|<link|href="[^#]|url\([^#]', page)
    assert {*tmp_path.iterdir()} == {trace, report}


def test_the_answer_holds_both_peaks():
    result = plan(prompt_length=100, output_length=20, n=3, kv_bytes_per_token=2**26)
    assert "needs 12.00 GiB of cache with copy-on-write, against 24.00 GiB" in str(result)


def test_a_report_with_nowhere_to_go_is_refused(tmp_path):
    trace = tmp_path / "trace.csv"
    trace.write_text(TRACE)
    with pytest.raises(OSError, match="no writable folder"):
        plan(trace, kv_bytes_per_token=1, report=tmp_path / "absent" / "plan.html")
    with pytest.raises(ValueError, match="overwrite"):
        plan(trace, kv_bytes_per_token=1, report=trace)
    assert trace.read_text() == TRACE
