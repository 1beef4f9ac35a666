"""A checkpoint's tokenizer, and what it costs in memory."""

from typing import Any

from transformers import AutoTokenizer

from noria.errors import NoriaError, first_line
from noria.modeling.blueprint import Blueprint
from noria.modeling.gguf_tokenizer import load_gguf_tokenizer

_VOCABULARIES = (
    "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model",
    "sentencepiece.bpe.model", "tekken.json", "tiktoken.model",
)  # fmt: skip


def load_tokenizer(blueprint: Blueprint, trust_remote_code: bool) -> Any:
    """None where the checkpoint has none: transformers would make up an empty one."""
    source, files = blueprint.source, (*_VOCABULARIES, "tokenizer_config.json")
    if not (_gguf_tokens(blueprint) if source.gguf else any(map(source.size, files))):
        return None
    try:
        if source.gguf:
            return load_gguf_tokenizer(source.folder / blueprint.index.files[0])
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


def tokenizer_bytes(blueprint: Blueprint) -> int:
    """An estimate from the files' sizes. SmolLM2's and GPT-2's take 620 and 670 bytes a token."""
    if blueprint.source.gguf:
        return 700 * _gguf_tokens(blueprint)
    largest = max(blueprint.source.size(name) or 0 for name in _VOCABULARIES)
    return min(700 * blueprint.shape.vocabulary, 60 * largest)


def tokenizer_peak_bytes(blueprint: Blueprint) -> int:
    """While it loads. GGUF's merges pass through Python's objects."""
    return 2 * tokenizer_bytes(blueprint) + 300 * _gguf_tokens(blueprint, "merges")


def _gguf_tokens(blueprint: Blueprint, kind: str = "tokens") -> int:
    tokens = blueprint.gguf_metadata.get(f"tokenizer.ggml.{kind}")
    return len(tokens) if isinstance(tokens, range) else 0
