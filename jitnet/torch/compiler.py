"""The `torch.compile` backend: Dynamo's graph goes through AOTAutograd, and then into regions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd

from jitnet.errors import ArgumentError
from jitnet.torch import composites, saving
from jitnet.torch.decompositions import decompositions
from jitnet.torch.partition import Partitioner

_DEFAULTS = {"fallback": True, "freeze": False}


def backend(
    graph: Any,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """Compiles a graph for `torch.compile(..., backend="jitnet")`.

    With the option `fallback` off, a node that would run in torch is an error. With `freeze` on,
    a graph that needs no gradients takes parameters and buffers as constants. Inductor's `mode`
    is accepted, and has no effect.
    """
    settings = _DEFAULTS | dict(options or {})
    if unknown := sorted(settings.keys() - _DEFAULTS.keys()):
        raise ArgumentError(f"the options are fallback and freeze, not {', '.join(unknown)}")
    compile_graph = functools.partial(_compile, fallback=settings["fallback"])
    through_aot = aot_autograd(
        fw_compiler=compile_graph,
        inference_compiler=functools.partial(
            compile_graph, is_inference=True, freeze=settings["freeze"]
        ),
        decompositions=decompositions(),
        partition_fn=saving.split,
        keep_inference_input_mutations=True,
    )
    with composites.kept_whole():
        return through_aot(graph, example_inputs)


def _compile(
    module: Any,
    example_inputs: Sequence[Any],
    fallback: bool,
    is_inference: bool = False,
    freeze: bool = False,
) -> Callable[[list[Any]], Any]:
    """An ATen graph as a function of one list, which it empties so that operands can be freed."""
    outer = Partitioner(module, _weights(module) if freeze else (), fallback, is_inference).build()
    outer.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
    outer.recompile()
    forward = outer.forward

    def run(args: list[Any]) -> Any:
        return forward(args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _weights(module: Any) -> set[Any]:
    """The inputs that are parameters or buffers, and that the graph does not write to."""
    metadata = torch._guards.TracingContext.get().fw_metadata
    inputs = module.graph.find_nodes(op="placeholder")
    return {
        inputs[n]
        for n in metadata.static_input_indices
        if not metadata.input_info[n].mutates_data
        and all(type(size) is int for size in inputs[n].meta["val"].shape)
    }
