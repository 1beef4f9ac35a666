"""A checkpoint's tokenizer, and what it costs in memory."""

from typing import Any

from transformers import AutoTokenizer

from noria.checkpoint.source import Source
from noria.errors import NoriaError, first_line

_VOCABULARIES = (
    "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model",
    "sentencepiece.bpe.model", "tekken.json", "tiktoken.model",
)  # fmt: skip


def load_tokenizer(source: Source, trust_remote_code: bool) -> Any:
    """None where the checkpoint has none: transformers would make up an empty one."""
    if not any(source.size(name) for name in (*_VOCABULARIES, "tokenizer_config.json")):
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            source.folder, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # the tokenizers library raises a bare Exception
        raise NoriaError(
            f"Cannot load the tokenizer of {source.name}: {first_line(error)}. "
            "Check its tokenizer files, or download them again."
        ) from error
    is_empty = len(tokenizer) <= len(tokenizer.get_added_vocab())
    return None if is_empty and not any(source.size(name) for name in _VOCABULARIES) else tokenizer


def tokenizer_bytes(source: Source, vocabulary: int) -> int:
    """An estimate from the files' sizes. SmolLM2's and GPT-2's take 620 and 670 bytes a token."""
    return min(700 * vocabulary, 60 * max(source.size(name) or 0 for name in _VOCABULARIES))
