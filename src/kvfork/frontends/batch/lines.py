"""What a row's line of output holds, besides what the journal needs."""

from typing import Any

from kvfork.frontends.batch.job import RowOutcome
from kvfork.outputs import MEASURED_FIELDS, Output

Json = dict[str, Any]


def own_form(outcome: RowOutcome) -> Json:
    line = {"input": outcome.row.fields}
    if outcome.error is not None:
        earlier = {"earlier_outputs": outcome.earlier} if outcome.earlier else {}
        return line | {"error": outcome.error} | earlier
    drawn = outcome.result.outputs if outcome.result else []
    line["outputs"] = [*outcome.earlier, *map(_output, drawn)]
    if vote := outcome.vote:
        line["vote"] = {name: value for name, value in vars(vote).items() if name != "result"}
    return line


def openai_form(outcome: RowOutcome) -> Json:
    row = outcome.row
    line = {"id": f"batch_req_{row.index}", "custom_id": row.request.get("custom_id")}
    if outcome.error:
        error = {"code": outcome.code or "invalid_request_error", "message": outcome.error}
        return line | {"response": None, "error": error}
    response = {"status_code": 200, "request_id": f"req_{row.index}", "body": outcome.reply}
    return line | {"response": response, "error": None}


def _output(output: Output) -> Json:
    fields = {name: value for name, value in vars(output).items() if name != "score"}
    if not output.message:
        del fields["message"]
    for name in MEASURED_FIELDS:
        if fields[name] is None:
            del fields[name]
    return fields | {"cumulative_logprob": output.cumulative_logprob}
