"""Loads a model with an adapter to train, and with room for its optimiser."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import torch

from noria.adapters.apply import apply_adapter, explaining_peft, wrap
from noria.adapters.files import Adapter, peft_library
from noria.adapters.targets import find_targets, with_room_to_train
from noria.checkpoint.hub import Repository
from noria.checkpoint.source import Source
from noria.modeling.blueprint import draw_blueprint
from noria.modeling.loader import load_model, runtime_of
from noria.modeling.options import Options
from noria.training.settings import Recipe


@contextlib.contextmanager
def trainable(
    source: Source, adapter: Adapter | None, recipe: Recipe, options: Options
) -> Iterator[Any]:
    """PEFT's model. Without an `adapter` to go on from, a new one is made by the recipe."""
    peft = peft_library()
    targets = (
        {} if adapter else find_targets(draw_blueprint(source, options), recipe.target_modules)
    )
    nbytes = adapter.nbytes if adapter else 4 * recipe.rank * sum(targets.values())
    model = load_model(source, with_room_to_train(options, nbytes))
    with contextlib.closing(runtime_of(model)):
        if adapter:
            wrapped = apply_adapter(model, adapter, is_trainable=True)
        else:
            config = peft.LoraConfig(
                r=recipe.rank,
                lora_alpha=recipe.alpha or 2 * recipe.rank,
                lora_dropout=recipe.dropout,
                target_modules=_shortest(
                    list(targets), [name for name, _ in model.named_modules()]
                ),
                task_type="CAUSAL_LM",
            )
            torch.manual_seed(recipe.seed)
            with explaining_peft("PEFT cannot adapt this model"):
                wrapped = wrap(model, config)
        is_local = os.path.exists(os.path.expanduser(source.name)) and not isinstance(
            source, Repository
        )
        config = wrapped.peft_config["default"]
        config.base_model_name_or_path = (
            os.path.abspath(os.path.expanduser(source.name)) if is_local else source.name
        )
        config.revision = options.revision
        yield wrapped


def _shortest(targets: list[str], modules: list[str]) -> list[str]:
    """The endings that mean just those modules. Other tools expect names such as q_proj."""
    others = {*modules} - {*targets}
    # PEFT takes these names to mean packed experts too, where a model has them.
    has_experts = any(name.endswith(".experts") for name in modules)
    taken = {".".join(name.split(".")[-count:]) for name in others for count in range(1, 9)}

    def ending(path: str) -> str:
        parts = path.split(".")
        least = 2 if has_experts and re.fullmatch(r"(gate|up|down)_proj|w\d", parts[-1]) else 1
        endings = (".".join(parts[-count:]) for count in range(least, len(parts)))
        return next((each for each in endings if each not in taken), path)

    return sorted({ending(path) for path in targets})
