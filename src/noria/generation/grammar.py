"""Holds an answer to a JSON schema, by llguidance."""

import functools
import json
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from noria import system
from noria.errors import NoriaError, first_line
from noria.generation.text import end_tokens
from noria.modeling.loader import runtime_of

# One space at most: a model that may write any amount of it sometimes writes nothing else.
_LAYOUT = {"whitespace_pattern": r"[\x20]?"}


def _library() -> Any:
    try:
        import llguidance.hf
    except ImportError:
        raise NoriaError(
            "A schema needs llguidance. Install it with `pip install llguidance`."
        ) from None
    return llguidance


def compile_schema(schema: object) -> str:
    """Needs no model, so a schema can be checked before one is loaded."""
    matcher = _library().LLMatcher
    try:
        if not isinstance(schema, dict):
            raise TypeError("it must be a JSON object")
        compiled: str = matcher.grammar_from_json_schema(json.dumps(schema), defaults=_LAYOUT)
        if problem := matcher.validate_grammar(compiled):
            raise ValueError(problem)
    except (TypeError, ValueError, RecursionError) as error:
        problem = (
            "write anyOf for its oneOf" if "coerce_one_of" in str(error) else first_line(error)
        )
        raise NoriaError(f"The JSON schema cannot be used: {problem}.") from None
    return compiled


class Grammars:
    """A model's vocabulary as llguidance wants it, made at first use and charged to the budget."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model
        self._problem: str | None = None

    def prepare(self) -> None:
        """Does now all that touches the budget. If that fails, so does each schema."""
        try:
            _ = self._vocabulary
        except NoriaError as error:
            self._problem = str(error)

    @functools.cached_property
    def _vocabulary(self) -> Any:
        library = _library()
        runtime, before = runtime_of(self._model), system.process_memory()
        tokenizer: Any = self._model.tokenizer
        size = max(len(tokenizer), runtime.budget.model.vocabulary)
        runtime.make_room_for(self, 2000 * size)  # its peak, with the tokenizer as JSON
        try:
            ends = end_tokens(self._model) or None
            return library.hf.from_tokenizer(tokenizer, size, ends)
        except (ValueError, TypeError) as error:
            raise NoriaError(
                f"This model's tokenizer cannot follow a schema: {first_line(error)}."
            ) from None
        finally:
            system.trim_heap()
            runtime.make_room_for(
                self, min(1000 * size, max(300 * size, system.process_memory() - before))
            )

    def for_schema(self, schema: object) -> "Grammar":
        if self._problem:
            raise NoriaError(self._problem)
        return Grammar(self._vocabulary, compile_schema(schema))


class Grammar:
    def __init__(self, vocabulary: Any, compiled: str) -> None:
        self._vocabulary, self._compiled = vocabulary, compiled

    def start(self) -> "Matcher":
        return Matcher(_library().LLMatcher(self._vocabulary, self._compiled, log_level=0))


class Matcher:
    """One answer's way through a grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def restrict(self, logits: torch.Tensor) -> torch.Tensor:
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=logits.shape[-1], bitorder="little")
        return logits.masked_fill(torch.from_numpy(allowed == 0), -torch.inf)

    def take(self, token: int) -> bool:
        """Whether the answer is now whole, and nothing can follow."""
        self._matcher.consume_token(token)
        self._check()
        return bool(self._matcher.is_stopped())

    def _check(self) -> None:
        if self._matcher.is_error():
            problem = self._matcher.get_error().strip().partition("\n")[0][:200]
            raise NoriaError(f"The answer cannot follow the JSON schema: {problem}.")
