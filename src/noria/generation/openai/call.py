"""From the body of a call to our requests, one for each choice."""

import contextlib
import json
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedModel

from noria.errors import NoriaError
from noria.generation.grammar import Grammars
from noria.generation.openai.fields import FieldError, flag, mapping, number
from noria.generation.openai.tools import Tools, read_tools
from noria.generation.request import Request
from noria.generation.text import check_characters, encode_text, render_chat, tokenizer_of

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MOST_CHOICES, _MOST_STOPS, _MOST_STOP_CHARACTERS = 128, 16, 256
# Each with the values that ask for nothing. To ignore another would answer a different question.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,), "functions": (), "echo": (), "suffix": (), "audio": (),
    "modalities": (["text"],), "web_search_options": (),
}  # fmt: skip


@dataclass(frozen=True)
class Call:
    is_chat: bool
    requests: list[Request]
    prompt_tokens: int  # each prompt once, however many choices it has
    tools: Tools | None
    streams: bool
    streams_usage: bool


def read_call(
    model: PreTrainedModel, grammars: Grammars, url: object, body: object, defaults: Request
) -> Call:
    if url not in (CHAT, TEXT):
        raise NoriaError(f"The url is {url!r}. Noria answers {CHAT} and {TEXT}.")
    if not isinstance(body, dict):
        raise NoriaError("The body must be a JSON object.")
    for name, harmless in _UNSUPPORTED.items():
        if body.get(name) and body[name] not in harmless:
            raise FieldError(name, "is not supported. Leave it out")
    like = _settings(body, url == CHAT, defaults)
    tools, schema = read_tools(model, body) if url == CHAT else None, _schema(body)
    if tools and (tools.are_forced or schema is not None):
        schema = tools.schema(otherwise=None if tools.are_forced else schema)
    if schema is not None:
        like = replace(like, grammar=grammars.for_schema(schema))

    if url == CHAT:
        turns, offered = _messages(body.get("messages")), tools.offered if tools else None
        text = render_chat(model.tokenizer, turns, direct=schema is not None, tools=offered)
        prompts = [_encode(model, text, is_templated=bool(tokenizer_of(model).chat_template))]
    else:
        prompts = _prompts(model, body.get("prompt"))
    count = number(body, "n", int, 1, MOST_CHOICES // len(prompts), 1)
    requests = [
        replace(like, prompt=prompt, seed=None if like.seed is None else like.seed + choice)
        for prompt in prompts
        for choice in range(count)
    ]
    with_usage = flag(mapping(body, "stream_options"), "include_usage")
    return Call(
        url == CHAT, requests, sum(map(len, prompts)), tools, flag(body, "stream"), with_usage
    )


def _settings(body: dict[str, Any], is_chat: bool, defaults: Request) -> Request:
    length = "max_tokens" if body.get("max_completion_tokens") is None else "max_completion_tokens"
    if not is_chat:
        likeliest = (
            None if body.get("logprobs") is False else number(body, "logprobs", int, 0, 20, None)
        )
    elif flag(body, "logprobs"):
        likeliest = number(body, "top_logprobs", int, 0, 20, 0)
    elif likeliest := body.get("top_logprobs") or None:
        raise FieldError("top_logprobs", "needs logprobs to be true")
    return replace(
        defaults,
        max_tokens=number(body, length, int, 1, 2**31, defaults.max_tokens),
        temperature=number(body, "temperature", float, 0, 100, defaults.temperature),
        top_p=number(body, "top_p", float, 0, 1, None),
        seed=number(body, "seed", int, -(2**63), 2**63 - 1, defaults.seed),
        stop=_stops(body.get("stop")),
        frequency_penalty=number(body, "frequency_penalty", float, -2, 2, 0.0),
        presence_penalty=number(body, "presence_penalty", float, -2, 2, 0.0),
        logit_bias=_biases(mapping(body, "logit_bias")),
        likeliest=likeliest,
    )


def _stops(given: object) -> tuple[str, ...]:
    stops = [] if given in (None, "") else [given] if isinstance(given, str) else given
    if not (
        isinstance(stops, list)
        and len(stops) <= _MOST_STOPS
        and all(isinstance(s, str) and 0 < len(s) <= _MOST_STOP_CHARACTERS for s in stops)
    ):
        limits = f"up to {_MOST_STOPS} strings of 1 to {_MOST_STOP_CHARACTERS} characters"
        raise FieldError("stop", f"must be a string, or a list of {limits}")
    return tuple(stops)


def _biases(given: dict[str, Any]) -> dict[int, float]:
    with contextlib.suppress(FieldError, ValueError):
        return {int(token): number(given, token, float, -100, 100, 0.0) for token in given}
    raise FieldError("logit_bias", "must map token ids to numbers from -100 to 100")


def _encode(model: PreTrainedModel, text: str, is_templated: bool) -> list[int]:
    check_characters(model, text)
    return encode_text(model.tokenizer, text, is_templated)


def _prompts(model: PreTrainedModel, given: Any) -> list[list[int]]:
    def is_tokens(value: object) -> bool:
        return isinstance(value, list) and all(type(token) is int for token in value)

    prompts = given if isinstance(given, list) and not is_tokens(given) else [given]
    if len(prompts) > MOST_CHOICES or not all(isinstance(p, str) or is_tokens(p) for p in prompts):
        raise FieldError(
            "prompt", f"must be a string or token ids, or up to {MOST_CHOICES} of them"
        )
    return [_encode(model, p, False) if isinstance(p, str) else p for p in prompts]


def _messages(messages: object) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not messages:
        raise FieldError("messages", "must be a list that is not empty")
    turns = []
    for message in messages:
        match message:
            case {"role": "system" | "developer" | "user" | "assistant" | "tool" as role}:
                turn = {key: value for key, value in message.items() if value is not None}
            case _:
                raise FieldError(
                    "messages", "must each have a role: system, user, assistant or tool"
                )
        content = turn.get("content", "")
        if isinstance(content, list) and all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
        ):
            content = "".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise FieldError("messages", "must have only text as their content")
        if "tool_calls" in turn:
            turn["tool_calls"] = _earlier_calls(turn["tool_calls"])
        turns.append(turn | {"role": "system" if role == "developer" else role, "content": content})
    return turns


def _earlier_calls(calls: Any) -> list[dict[str, Any]]:
    """Templates want arguments as objects, where OpenAI sends them as text."""
    try:
        functions = [call["function"] for call in calls]
        return [
            call | {"function": function | {"arguments": json.loads(function["arguments"] or "{}")}}
            for call, function in zip(calls, functions, strict=True)
        ]
    except (TypeError, KeyError, ValueError, RecursionError):
        raise FieldError("messages", "has tool_calls without a function and its JSON") from None


def _schema(body: dict[str, Any]) -> object:
    match body.get("response_format"):
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise FieldError("response_format", "must be text, json_object, or json_schema with a schema")
