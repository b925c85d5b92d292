import gzip
import io

import pyarrow.csv
import pyarrow.parquet
import pytest

from kvfork.planner.traces import TraceSchema, read_trace
from kvfork.planner.traffic import TraceRequest

EXPECTED = [
    TraceRequest(0, 4808, (10,)),
    TraceRequest(52_000, 310, (8,)),
    TraceRequest(1_500_000, 7, (27,)),
]
AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    "2023-11-16 18:17:03.9799600,4808,10\n"
    "2023-11-16 18:17:04.0319600,310,8\n"
    "2023-11-16 18:17:05.4799600,7,27\n"
)
VIDUR = "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,4808,10\n0.052,310,8\n1.5,7,27\n"
MOONCAKE = (
    '{"timestamp": 10, "input_length": 4808, "output_length": 10, "hash_ids": []}\n\n'
    '{"timestamp": 62, "input_length": 310.0, "output_length": "8"}\n'
    '{"output_length": 27, "Timestamp": 1510, "input_length": 7}'
)
BURSTGPT = (
    "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "5,ChatGPT,4808,10,4818,API log\n5.052,GPT-4,310,8,318,API log\n"
    "6,GPT-4,0,0,0,API log\n6,GPT-4,12,0,12,API log\n6.5,GPT-4,7,27,34,API log\n"
)
PLAIN = "time,prompt_length,output_length\n"
HEADER, *ROWS = AZURE.splitlines(keepends=True)

FORMS = {
    "azure": AZURE,
    "vidur": VIDUR,
    "mooncake": MOONCAKE,
    "jsonl-title": "# November\n" + MOONCAKE,
    "burstgpt": BURSTGPT,
    "gzip": gzip.compress(AZURE.encode()),
    "gzip-jsonl": gzip.compress(MOONCAKE.encode()),
    "bom-crlf": "\ufeff" + AZURE.replace("\n", "\r\n"),
    "cr": AZURE.replace("\n", "\r"),
    "tabs": AZURE.replace(",", "\t"),
    "decimal-commas": VIDUR.replace(",", ";").replace(".", ",").replace("4808", "4808,0"),
    "header-case": AZURE.replace(HEADER, ' timestamp , "Context Tokens", GENERATED_TOKENS\n'),
    "empty-rows": AZURE.replace("\n", "\n,,\n\n"),
    "title": ("Caf\xe9 traffic, November,\n\n" + AZURE).encode("cp1252"),
    "floats": AZURE.replace("4808", "4808.0").replace(",310", ",3.1E+02"),
    "thousands": AZURE.replace("4808", '"4,808"'),
    "reversed": HEADER + "".join(reversed(ROWS)),
    "us-dates": AZURE.replace("2023-11-16", "11/16/2023"),
    "either-day": AZURE.replace("2023-11-16", "01.02.2023"),
    "zones": AZURE.replace("18:17:05.4799600", "19:17:05.4799600+01:00"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, **schema):
        path = tmp_path / "trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path, TraceSchema(**schema))

    return read


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_requests(read, form):
    assert read(FORMS[form]).requests == EXPECTED


@pytest.mark.parametrize("text", [AZURE, VIDUR, BURSTGPT], ids=["azure", "vidur", "burstgpt"])
def test_parquet_gives_the_same_requests(tmp_path, text):
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(io.BytesIO(text.encode())), tmp_path / "trace")
    assert read_trace(tmp_path / "trace", TraceSchema()).requests == EXPECTED


def test_a_byte_that_is_not_utf_8_harms_no_other_field(read):
    line = b'{"prompt_length": 5, "output_length": 2, "note": "caf\xe9"}'
    assert read(line).requests == [TraceRequest(0, 5, (2,))]


def test_failed_requests_are_counted_and_reported(read):
    traffic = read(BURSTGPT)
    assert traffic.failed == 2
    assert any("Failed" in note for note in traffic.notes)


def test_flags_name_other_columns(read):
    text = "at,in,out\n0,4808,10\n52,310,8\n1500,7,27\n"
    columns = {"time": "AT", "prompt": "in", "output": "out"}
    assert read(text, columns=columns, time_unit="ms").requests == EXPECTED
    with pytest.raises(ValueError, match="'when': missing"):
        read(text, columns={**columns, "time": "when"})


def test_samples_per_request(read):
    text = 'prompt_length,output_length,n\n5,7,\n5,7,3\n5,"[1, 200]",\n5,[4],\n'
    traffic = read(text)
    assert [r.samples(2) for r in traffic.requests] == [(7, 7), (7, 7, 7), (1, 200), (4,)]
    assert not traffic.timed
    assert read('{"prompt_length": 5, "output_lengths": [2, 3]}').requests[0].samples(9) == (2, 3)


def test_hash_ids_may_have_become_floats(read):
    text = '{"prompt_length": 600, "output_length": 1, "hash_ids": [7.0, 8]}'
    assert read(text).requests[0].hash_ids == (7, 8)


def test_the_order_of_tied_rows_does_not_matter(read):
    rows = ["0,9,1\n", "0,3,1\n", "1,5,5\n"]
    assert read(PLAIN + "".join(rows)) == read(PLAIN + "".join(reversed(rows)))


@pytest.mark.parametrize("cell", ["-4", "", "1e12", "9" * 5000, "4.5", "4.000", "nan", "many"])
def test_a_bad_length_names_its_line_and_column(read, cell):
    with pytest.raises(ValueError, match="line 5, column 'ContextTokens'"):
        read("Title\n\n" + AZURE.replace(",310", f",{cell}"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (PLAIN, "no requests"),
        ("[\n" + MOONCAKE, "line 4: the JSON array is broken"),
        (MOONCAKE[5:], "line 1 is not valid JSON"),
        ("a,b\n1,2\n", "--prompt-column"),
        (AZURE.encode("utf-16"), "UTF-8"),
        (gzip.compress(AZURE.encode())[:-12], "damaged"),
        (ROWS[0] + AZURE, "line 1 looks like data"),
        (PLAIN + "0,4,808,10\n", "line 2 has 4 cells"),
        (PLAIN + "0,4\n", "line 2, column 'output_length': the value is missing"),
        (PLAIN + '0,"4,1\n1,2,3\n', "line 2: a quote is not closed"),
        (PLAIN + "0,4,1\n,4,1\n", "line 3, column 'time'"),
        (PLAIN + "17:04.0,4,1\n", "has no date"),
        (PLAIN + "1/2/2024 9:00,4,1\n2/2/2024 9:00,4,1\n", "line 3.*day and month"),
        (HEADER + "45246.76,4,1\n", "--time-unit"),
        (AZURE + "5,4,1\n", "line 5.*are dates"),
        ("time,prompt_length,prompt_length,output_length\n0,1,2,3\n", "both"),
        (MOONCAKE + '\n{"timestamp": 1, "output_length": 1}', "line 5, column 'input_length'"),
        (MOONCAKE + '\n{"input_length": 1, "output_length": 1}', "line 5.*only some"),
        (MOONCAKE + "\n{", "line 5 is not valid JSON"),
        ('{"prompt_length": true, "output_length": 1}', "prompt_length"),
        ('{"prompt_length": 9, "output_length": [1, 2], "n": 3}', "n is 3"),
        ('{"prompt_length": 9, "output_length": [1, 0]}', "at least 1 token"),
        ('{"prompt_length": 9, "output_length": 1, "hash_ids": [1, 2]}', "--hash-block-size"),
    ],
)
def test_a_bad_file_names_the_cause(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)
