"""OpenAI's chat and text completions, to our requests and back."""

import math
import time
from typing import Any

from transformers import PreTrainedModel

from noria.errors import NoriaError
from noria.generation.grammar import Grammars
from noria.generation.request import Request, Result
from noria.generation.text import decode_answer, encode_text, render_chat

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
# Each with the values that ask for nothing. To ignore another would answer a different question.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,), "best_of": (1,), "logprobs": (), "top_logprobs": (), "tools": (), "functions": (),
    "logit_bias": (), "frequency_penalty": (), "presence_penalty": (), "echo": (), "suffix": (),
}  # fmt: skip


def to_request(
    model: PreTrainedModel, grammars: Grammars, url: object, body: object, defaults: Request
) -> Request:
    if url not in (CHAT, TEXT):
        raise NoriaError(f"The url is {url!r}. Noria answers {CHAT} and {TEXT}.")
    if not isinstance(body, dict):
        raise NoriaError("The body must be a JSON object.")
    for name, harmless in _UNSUPPORTED.items():
        if body.get(name) and body[name] not in harmless:
            raise NoriaError(f"Noria does not support {name}. Leave it out.")
    schema = _schema(body.get("response_format"))
    if url == CHAT:
        text = render_chat(
            model.tokenizer, _messages(body.get("messages")), direct=schema is not None
        )
    elif not isinstance(text := body.get("prompt"), str):  # type: ignore[assignment]
        raise NoriaError("The prompt must be a string.")
    stop = body.get("stop") or []
    stop = [stop] if isinstance(stop, str) else stop
    if not isinstance(stop, list) or not all(isinstance(each, str) and each for each in stop):
        raise NoriaError("stop must be a string or a list of strings.")
    length = "max_tokens" if body.get("max_completion_tokens") is None else "max_completion_tokens"
    return Request(
        encode_text(model.tokenizer, text, is_templated=url == CHAT),
        max_tokens=_number(body, length, int, 1, 2**31, defaults.max_tokens),
        temperature=_number(body, "temperature", float, 0, 100, defaults.temperature),
        top_p=_number(body, "top_p", float, 0, 1, None),
        seed=_number(body, "seed", int, -(2**63), 2**63 - 1, defaults.seed),
        stop=tuple(stop),
        grammar=defaults.grammar if schema is None else grammars.for_schema(schema),
    )


def _number(
    body: dict[str, Any], name: str, kind: type, least: int, most: int, default: Any
) -> Any:
    if (value := body.get(name)) is None:
        return default
    if type(value) not in (int, kind) or not least <= value <= most or math.isnan(value):
        raise NoriaError(
            f"{name} must be a{' whole' * (kind is int)} number from {least} to {most}."
        )
    return kind(value)


def _messages(messages: object) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not messages:
        raise NoriaError("messages must be a list that is not empty.")
    turns = []
    for message in messages:
        if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
            raise NoriaError("Each message must be an object with a role.")
        content = message.get("content") or ""
        if isinstance(content, list) and all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
        ):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise NoriaError("A message's content must be text.")
        turns.append(
            message | {"role": "system" if role == "developer" else role, "content": content}
        )
    return turns


def _schema(wanted: Any) -> object:
    match wanted:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise NoriaError("response_format must be text, json_object, or json_schema with a schema.")


def to_response(model: PreTrainedModel, url: str, result: Result, name: str) -> dict[str, Any]:
    text, used = decode_answer(model, result), (len(result.request.prompt), len(result.token_ids))
    answer = {"message": {"role": "assistant", "content": text}} if url == CHAT else {"text": text}
    return {
        "id": f"{'chatcmpl' if url == CHAT else 'cmpl'}-{name}",
        "object": "chat.completion" if url == CHAT else "text_completion",
        "created": int(time.time()),
        "model": model.name_or_path,
        "choices": [
            {"index": 0, **answer, "logprobs": None, "finish_reason": result.finish_reason}
        ],
        "usage": {
            "prompt_tokens": used[0],
            "completion_tokens": used[1],
            "total_tokens": sum(used),
        },
    }
