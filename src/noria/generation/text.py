"""Between text and tokens."""

from typing import Any

from noria.errors import NoriaError, first_line


def encode_prompt(tokenizer: Any, prompt: str, raw: bool) -> list[int]:
    """As a user's turn in the chat template, unless `raw` or the model has none."""
    if raw or not tokenizer.chat_template:
        return list(tokenizer(prompt, verbose=False)["input_ids"])
    try:
        turn = [{"role": "user", "content": prompt}]
        text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template is a program, and may raise anything
        raise NoriaError(
            f"The model's chat template failed: {first_line(error)}. Use --raw to skip it."
        ) from error
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


class TextStream:
    """Turns tokens into text as they come, holding back a character that is not whole yet."""

    def __init__(self, tokenizer: Any, before: list[int]) -> None:
        """A token's text can depend on those `before` it, as a leading space does."""
        self._tokenizer = tokenizer
        self._tokens = before[-8:]
        self._shown = len(self._decode())
        self.text = ""

    def add(self, token: int) -> str:
        self._tokens.append(token)
        return self._advance(self._decode().rstrip("\ufffd"))

    def finish(self) -> str:
        return self._advance(self._decode())

    def _advance(self, text: str) -> str:
        new = text[self._shown :]
        self._shown += len(new)
        self.text += new
        return new

    def _decode(self) -> str:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(self._tokens, **options))
