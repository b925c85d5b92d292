"""`/tokenize` and `/detokenize`, as vLLM has them."""

from kvfork.frontends.openai.errors import ApiError, blaming
from kvfork.frontends.openai.intake import Intake
from kvfork.frontends.openai.protocol import DetokenizeBody, TokenizeBody
from kvfork.text.tools import Json


def tokenize(intake: Intake, body: TokenizeBody) -> Json:
    intake.check_model(body.model)
    limits, tokenizer = intake.limits, intake.limits.tokenizer
    if (body.prompt is None) == (not body.messages):
        raise ApiError(400, "give either prompt or messages", "prompt")
    with blaming("messages" if body.messages else "prompt", limits.max_length):
        text = body.prompt or ""
        if body.messages:
            text = tokenizer.render([message.plain() for message in body.messages], body.options())
        bos = not body.messages if body.add_special_tokens is None else body.add_special_tokens
        tokens = text and (
            tokenizer.encode(text, start=True) if bos else tokenizer.encode_rendered(text)
        )
    return {
        "count": len(tokens),
        "max_model_len": limits.max_length,
        "tokens": list(tokens),
        "token_strs": intake.spelling.pieces(tokens or []) if body.return_token_strs else None,
    }


def detokenize(intake: Intake, body: DetokenizeBody) -> Json:
    intake.check_model(body.model)
    with blaming("tokens", intake.limits.max_length):
        return {"prompt": intake.spelling.join(intake.limits.tokenizer.check(body.tokens))}
