"""Tracing a loop round by round, where it has to be part of a trace and cannot be native."""

from __future__ import annotations

from typing import Any

import numpy as np

import jitnet.lang as jl
from jitnet.graph.execution.tracer import Irregular, Tracer
from jitnet.graph.io.tensors import empty_stack
from jitnet.graph.ir.graph import OnnxGraph, OnnxNode, TensorInfo, loop_header
from jitnet.kernels.movement import stack


class UnrollingTracer(Tracer):
    """For a whole graph under `jit` or with gradients, which leaves no node to an interpreter."""

    def _loop(self, node: OnnxNode) -> list[Any]:
        try:
            return super()._loop(node)
        except Irregular:
            return self._unrolled(node)

    def _unrolled(self, node: OnnxNode) -> list[Any]:
        count, condition = (self[name] for name in (*node.inputs, "", "")[:2])
        states = [self[name] for name in node.inputs[2:]]
        body: OnnxGraph = node.attributes["body"]
        counter_shape, condition_shape = loop_header(body)
        most = None if count is None else int(jl.known(count)[0])
        going, rounds = condition, list[list[Any]]()
        while most is None or len(rounds) < most:
            if condition is not None and not jl.known(going)[0]:
                break
            header = np.full(counter_shape, len(rounds)), np.full(condition_shape, True)
            going, *results = self._graph(body, [*map(jl.constant, header), *states])
            rounds.append(results[len(states) :])
            states = results[: len(states)]
        declared = enumerate(body.outputs[1 + len(states) :])
        return [*states, *(_stacked(info, [r[n] for r in rounds]) for n, info in declared)]


def _stacked(declared: TensorInfo, outputs: list[jl.Value]) -> jl.Value:
    return stack(outputs) if outputs else jl.constant(empty_stack(declared))
