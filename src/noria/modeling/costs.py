"""Counts what a model costs whatever the pass, and makes the budget."""

from dataclasses import replace

from noria import system
from noria.kernels.choice import choose_kernels
from noria.modeling.blueprint import Blueprint
from noria.modeling.options import Options
from noria.modeling.skeleton import computed_tensors
from noria.modeling.tokenizer import tokenizer_bytes
from noria.planning.budget import Budget, streaming_overhead
from noria.sizes import KIB, MIB

_MODULE_BYTES = 4 * KIB  # Python's objects for one module and its tensors
_SLACK_BYTES = 2 * MIB  # threads' stacks and heaps, small temporaries
# What a process adds between loading and its first tokens: pages of torch's code, the heap that
# glibc keeps, the chat template's engine.
_WARM_UP_BYTES = 44 * MIB
# torch's code is not the model's memory, but the first pass does bring this much of it into RSS.
# A budget for a tiny model cannot allow for that.
_CODE_BYTES = 32 * MIB


def make_budget(blueprint: Blueprint, options: Options) -> Budget:
    """Must run before the tokenizer or any weight is loaded."""
    tiling, model = blueprint.tiling, blueprint.skeleton
    computed = computed_tensors(model, blueprint.absent).values()
    weights = max((matrix.rows * matrix.cols for matrix in tiling.matrices), default=0)
    tokenizer = tokenizer_bytes(blueprint.source, blueprint.shape.vocabulary)
    fixed = (
        plain_bytes(blueprint)
        + sum(tensor.nbytes for tensor in computed)
        + tokenizer
        + streaming_overhead(tiling)
        + choose_kernels().scratch_bytes(tiling.largest_span, weights)
        + _SLACK_BYTES
    )
    budget = Budget(options.total_memory(), fixed, options.whole_process, tiling, blueprint.shape)
    if not options.whole_process:
        fixed += _MODULE_BYTES * sum(1 for _ in model.modules())
        return replace(budget, fixed=fixed, cushion=_CODE_BYTES * (tiling.total_span > 128 * MIB))
    system.trim_heap()
    process = system.process_memory()
    loading = max(system.peak_memory(), process + 2 * tokenizer)
    return replace(budget, fixed=fixed + process + _WARM_UP_BYTES, loading=loading)


def plain_bytes(blueprint: Blueprint) -> int:
    return sum(binding.stored.numel * binding.dtype.itemsize for binding in blueprint.plain)
