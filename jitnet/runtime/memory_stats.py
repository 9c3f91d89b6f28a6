"""Counts the memory that live tensors hold."""

from __future__ import annotations

from dataclasses import astuple, dataclass


@dataclass(slots=True)
class Memory:
    """The tensors that are alive. Two that share memory, as a reshape does, count twice."""

    tensors: int = 0
    bytes: int = 0
    peak_bytes: int = 0


class _Usage(Memory):
    __slots__ = ()

    def add(self, size: int) -> None:
        """Counts a new tensor."""
        self.tensors += 1
        self.bytes += size
        if self.bytes > self.peak_bytes:
            self.peak_bytes = self.bytes

    def remove(self, size: int) -> None:
        """Forgets a tensor."""
        self.tensors -= 1
        self.bytes -= size


USAGE = _Usage()


def memory() -> Memory:
    """A snapshot of the memory that live tensors and loaded weights hold."""
    return Memory(*astuple(USAGE))
