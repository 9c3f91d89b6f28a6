"""Works out which cells hold the closure variables of a frame, since a frame does not show them.

The frame's function is either a tracked one, whose cells are known, or one that the trace has made.
The second kind takes each variable from the frame that made it.
"""

from __future__ import annotations

from collections.abc import Collection
from types import CodeType, FrameType
from typing import TypeAlias

from jitnet.eager.guards.kinds import MISSING
from jitnet.eager.guards.locations import Access, Location, Tracked, fetch
from jitnet.eager.guards.state import OutsideState

Candidates: TypeAlias = dict[str, dict[Tracked | None, None]]
"""For each closure variable, the cells that may hold it. None stands for one of the trace's own."""


class Cells:
    """The closure variables of one frame."""

    def __init__(
        self, frame: FrameType, state: OutsideState, nested: dict[CodeType, Candidates]
    ) -> None:
        """`nested` has the code that observed frames make functions of, and gains this frame's."""
        self._frame, self._state, code = frame, state, frame.f_code
        inherited = nested.get(code, {})
        self._candidates = {name: dict(inherited.get(name, {})) for name in code.co_freevars}
        for closure in state.closures.get(code, ()):
            if all(map(self._fits, closure, closure.values())):
                for name, cell in closure.items():
                    self._candidates[name][cell] = None
        for inner in (x for x in code.co_consts if isinstance(x, CodeType)):
            passed = nested.setdefault(inner, {name: {} for name in inner.co_freevars})
            for name, cells in passed.items():
                cells |= self._candidates.get(name) or {None: None}

    def load(self, name: str) -> tuple[Location, ...]:
        """Reads the variable `name`, and gives the reads that are left pending."""
        locations, is_certain = self._locations(name)
        if is_certain:
            return tuple(x for location in locations for x in self._state.load(location)[1])
        for location in locations:
            self._state.read(location)
            self._state.may_store(location)  # which keeps `defer` from reporting it
        return ()

    def store(self, name: str, sources: Collection[Location]) -> None:
        """Notes an assignment to the variable `name` of a value computed from `sources`."""
        locations, is_certain = self._locations(name)
        if locations and is_certain:
            return self._state.store(locations[0], sources)
        self._state.use(sources)
        for location in locations:
            self._state.may_store(location)
        return None

    def _locations(self, name: str) -> tuple[list[Location], bool]:
        """The outside cells that may hold `name`, and whether there is no other choice."""
        cells = [x for x in self._candidates.get(name, ()) if x is None or self._fits(name, x)]
        locate = self._state.location
        return [locate(x, Access.ATTRIBUTE, "cell_contents", name) for x in cells if x], len(
            cells
        ) < 2

    def _fits(self, name: str, cell: Tracked) -> bool:
        content = fetch(cell.value, Access.ATTRIBUTE, "cell_contents")
        return content is self._frame.f_locals.get(name, MISSING)
