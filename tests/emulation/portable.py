"""A toolchain that stops at PTX, so that a card can run the schedules of an older generation."""

from jitnet.backends.cuda.llvm.toolchain import assembly


def object_code(source, target):
    return assembly(source, target).encode() + b"\0"
