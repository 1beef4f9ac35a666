"""The tokenizer in a GGUF file's metadata, by transformers' own converters."""

import warnings
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf import convert_gguf_tokenizer, get_gguf_tokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

_AS_GPT2 = (None, "default", "gpt-2", "olmo", "mpt")
_DIGITS_APART = ("smollm", "starcoder", "refact", "command-r")
# A file names one end token, and chat models of these families stop at any of theirs.
_END_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>")


def load_gguf_tokenizer(path: Path) -> Any:
    architecture, described, settings = get_gguf_tokenizer(str(path))
    backend = _within(convert_gguf_tokenizer(architecture, described)[0], len(described["tokens"]))
    splitting = described.get("pre_tokenizer_type")
    if described["tokenizer_type"] == "gpt2" and splitting not in GGUF_PRE_TOKENIZER_SPLITS:
        if splitting in _DIGITS_APART:
            digits = pre_tokenizers.Digits(individual_digits=True)
            backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
        elif splitting not in _AS_GPT2:
            warnings.warn(
                f"{path.name} splits text by the rule {splitting!r}, which is unknown here. "
                "GPT-2's is used, so some prompts will be cut into other tokens than intended.",
                stacklevel=2,
            )
    if splitting in ("llama3", "llama-v3", "llama-bpe", "tekken"):
        backend.model.ignore_merges = True  # a word that is in the vocabulary stays whole
        settings.setdefault("add_bos_token", True)
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def _within(backend: Tokenizer, vocabulary: int) -> Tokenizer:
    """Without the special tokens that a converter adds of its own, and the model has no row for."""
    own = Tokenizer(backend.model)
    for part in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        if getattr(backend, part) is not None:
            setattr(own, part, getattr(backend, part))
    added = sorted(backend.get_added_tokens_decoder().items())
    own.add_tokens([token for number, token in added if number < vocabulary])
    return own


def end_tokens(metadata: dict[str, Any], tokenizer: Any) -> list[int]:
    named = (metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom"))
    added = tokenizer.get_added_vocab() if tokenizer is not None else {}
    found = [*named, *map(added.get, _END_TOKENS)]
    return list(dict.fromkeys(token for token in found if type(token) is int))
