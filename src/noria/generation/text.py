"""Between text and tokens."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from transformers import PreTrainedModel
from transformers.convert_slow_tokenizer import bytes_to_unicode

from noria.errors import ContextError, NoriaError, first_line
from noria.generation.request import Result
from noria.modeling.shape import context_limit

_PIECE, _CUT_TOKENS = 2**14, 32  # characters, and the tokens that cutting them off may add
LONG_PIECE, _BETWEEN_WORDS = 2**17, re.compile(r"(?<=\w) (?=\w)")
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


def tokenizer_of(model: PreTrainedModel) -> Any:
    if model.tokenizer is None:
        raise NoriaError(
            f"{model.name_or_path} has no tokenizer. Put its tokenizer files in the folder."
        )
    return model.tokenizer


def end_tokens(model: PreTrainedModel) -> list[int]:
    eos: Any = model.generation_config.eos_token_id
    return [] if eos is None else [eos] if isinstance(eos, int) else list(eos)


def encode_prompt(tokenizer: Any, prompt: str, raw: bool) -> list[int]:
    """As a user's turn in the chat template, unless `raw` or the model has none."""
    if is_templated := bool(tokenizer.chat_template) and not raw:
        prompt = render_chat(tokenizer, [{"role": "user", "content": prompt}])
    return encode_text(tokenizer, prompt, is_templated)


def render_chat(
    tokenizer: Any, turns: Sequence[Mapping[str, Any]], direct: bool = False, tools: object = None
) -> str:
    """Up to where the model answers. If `direct`, a model that can is asked not to think first."""
    if not tokenizer.chat_template:
        lines = (f"{turn['role'].capitalize()}: {turn['content']}\n\n" for turn in turns)
        return "".join(lines) + "Assistant:"
    options = {"enable_thinking": False} if direct else {}
    try:
        text = str(
            tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, tokenize=False, tools=tools, **options
            )
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise NoriaError(
            f"The model's chat template failed: {first_line(error)}. Change the messages, or give "
            "plain text: with --raw, or as a text completion."
        ) from error
    return text + "\n</think>\n\n" * (direct and text.rstrip().endswith("<think>"))


def check_characters(model: PreTrainedModel, text: str) -> None:
    """Refuses what is plainly too long by counting in pieces. Tokenising it whole takes memory."""
    limit, tokens = context_limit(model), 0
    for start in range(0, len(text), _PIECE) if limit and len(text) > max(limit, _PIECE) else ():
        piece = encode_text(model.tokenizer, text[start : start + _PIECE], is_templated=True)
        if limit and (tokens := tokens + len(piece) - _CUT_TOKENS) > limit:
            raise ContextError(
                f"The prompt has {len(text)} characters, and this model's context holds {limit} "
                "tokens. Shorten it."
            )


def encode_text(tokenizer: Any, text: str, is_templated: bool) -> list[int]:
    """A template has written the special tokens itself."""
    try:
        text.encode()
    except UnicodeError:
        raise NoriaError("The text has half of a character (a lone surrogate).") from None
    return list(tokenizer(text, add_special_tokens=not is_templated, verbose=False)["input_ids"])


def encode_long_text(tokenizer: Any, text: str) -> list[int]:
    return [token for piece in encode_in_pieces(tokenizer, text) for token in piece]


def encode_in_pieces(tokenizer: Any, text: str) -> Iterator[list[int]]:
    """They end before a space between two words, where no tokenizer joins."""
    start = 0
    while start < len(text):
        cut = _BETWEEN_WORDS.search(text, start + LONG_PIECE)
        stop = cut.start() if cut else len(text)
        if start:  # after a letter, since some tokenizers add a space at the very beginning
            lead = len(encode_text(tokenizer, "a", is_templated=True))
            yield encode_text(tokenizer, "a" + text[start:stop], is_templated=True)[lead:]
        else:
            yield encode_text(tokenizer, text[:stop], is_templated=False)
        start = stop


def decode_answer(model: PreTrainedModel, result: Result) -> str:
    """Without its end token, and up to the first of the request's stop strings."""
    ids = result.token_ids
    stream = TextStream(model.tokenizer, result.request.prompt)
    text = stream.finish(ids[:-1] if ids and ids[-1] in end_tokens(model) else ids)
    return text[
        : min((text.index(stop) for stop in result.request.stop if stop in text), default=None)
    ]


def token_bytes(tokenizer: Any, token: int) -> bytes:
    """Which may be only a part of a character."""
    piece = tokenizer.convert_ids_to_tokens(token) if token < len(tokenizer) else None
    if not isinstance(piece, str):
        return piece or b""
    if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    text = tokenizer.decode([token], clean_up_tokenization_spaces=False)
    if "\ufffd" in text and all(character in _BYTE_OF for character in piece):
        return bytes(_BYTE_OF[character] for character in piece)
    return (piece.replace("▁", " ") if piece.startswith("▁") else text).encode()


class TextStream:
    """Turns tokens into text as they come, holding back a character that is not whole yet."""

    def __init__(self, tokenizer: Any, before: list[int]) -> None:
        """A token's text can depend on those `before` it, as a leading space does."""
        self._tokenizer = tokenizer
        self._keep_end_of(before)
        self.text = ""

    def _keep_end_of(self, tokens: list[int]) -> None:
        """From the start of a character, or a run of byte tokens would all decode as errors."""
        for count in range(8, 12):
            self._tokens = tokens[-count:]
            if not (text := self._decode()).startswith("\ufffd"):
                break
        self._shown = len(text)

    def add(self, token: int) -> str:
        self._tokens.append(token)
        text = self._decode()
        new = self._advance(text.rstrip("\ufffd"))
        if len(self._tokens) > 64 and new and self._shown == len(text):  # or the time is quadratic
            self._keep_end_of(self._tokens)
        return new

    def finish(self, tokens: Sequence[int] = ()) -> str:
        self._tokens += tokens
        return self._advance(self._decode())

    def _advance(self, text: str) -> str:
        new = text[self._shown :]
        self._shown += len(new)
        self.text += new
        return new

    def _decode(self) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(self._tokens, **options))
