"""OpenAI's predicted outputs."""

import openai
import pytest
from tiny import tiny_tokenizer

DIGITS = tiny_tokenizer().encode("0123456789", add_special_tokens=False)
FIELDS = {"seed": 0, "max_tokens": 40, "temperature": 2, "allowed_token_ids": DIGITS}


def predicted(usage):
    details = usage.completion_tokens_details
    return details.accepted_prediction_tokens, details.rejected_prediction_tokens


def test_a_prediction_is_drafted_from_and_counted(serve):
    served = serve({"speculate": True})
    plain = served.chat(**FIELDS, user="another")
    text, before = plain.choices[0].message.content, served.metrics()
    assert plain.usage.completion_tokens_details is None

    reply = served.chat(**FIELDS, prediction={"type": "content", "content": text})
    assert reply.choices == plain.choices
    assert (reply.usage.completion_tokens, *predicted(reply.usage)) == (40, 40, 0)
    gained = {name: value - before[name] for name, value in served.metrics().items()}
    assert 30 < gained["tokens_accepted_total"] == 40 - gained["steps_total"]
    assert gained["tokens_drafted_total"] >= gained["tokens_accepted_total"]

    parts = [{"type": "text", "text": one} for one in (text[:10], "XYZ", text[15:])]
    *_, last = served.chat(
        **FIELDS,
        prediction={"type": "content", "content": parts},
        stream=True,
        stream_options={"include_usage": True},
    )
    assert predicted(last.usage) == (35, 3)


@pytest.mark.parametrize(("content", "rejected"), [("", 0), ("WXYZ", 4)])
def test_each_choice_counts_what_it_did_not_repeat(served, content, rejected):
    reply = served.complete("a", **FIELDS, n=3, prediction={"type": "content", "content": content})
    assert predicted(reply.usage) == (0, 3 * rejected)


@pytest.mark.parametrize("prediction", [{"type": "file", "content": "a"}, {"content": 5}, [1]])
def test_a_bad_prediction_is_refused_by_name(served, prediction):
    with pytest.raises(openai.BadRequestError, match="prediction"):
        served.chat(prediction=prediction)


def test_a_stream_has_all_the_text_before_an_error_among_drafts(serve):
    grammar, text = {"regex": "0123456789[xy]z{5000}"}, []
    stream = serve({"speculate": True}).complete(
        [5], stream=True, max_tokens=40, temperature=0, structured_outputs=grammar
    )
    with pytest.raises(openai.APIError, match="4,096 bytes"):
        text.extend(chunk.choices[0].text for chunk in stream)
    assert "".join(text) == "0123456789"
