"""jitnet's exceptions. Each also derives from the builtin that a Python user would catch."""


class JitnetError(Exception):
    """The base of every error that jitnet raises on purpose."""


class TraceError(JitnetError, TypeError):
    """Python code did something to a traced value that cannot be recorded."""


class ArgumentError(JitnetError, ValueError):
    """An argument has a value that the function does not take."""


class SignatureError(ArgumentError, TypeError):
    """A call has arguments that the function has no parameters for, or lacks some."""


class ShapeError(JitnetError, ValueError):
    """Shapes do not fit together."""


class AxisError(ShapeError, IndexError):
    """An axis number lies outside a tensor's rank."""


class DTypeError(JitnetError, TypeError, ValueError):
    """An element type is not supported, or does not suit the operation."""


class BoundsError(JitnetError, IndexError):
    """An index lies outside its axis."""


class GradientError(JitnetError, RuntimeError):
    """A gradient cannot be derived, or its tape was freed or is out of date."""


class DeviceError(JitnetError, ValueError):
    """A device is unknown, lacks something, or differs between operands."""


class OutOfMemoryError(DeviceError, MemoryError):
    """A device has too little memory left. Nothing is lost, and smaller calls still work."""


class CompileError(JitnetError, RuntimeError):
    """A generated kernel did not compile: a bug in jitnet, or a broken installation."""


class DistributedError(JitnetError, RuntimeError):
    """The ranks of a job cannot reach each other, or do not make the same calls."""


class ModelError(JitnetError, ValueError):
    """A model file is unreadable or malformed."""


class MissingModelError(ModelError, FileNotFoundError):
    """There is no file where a model was said to be."""


class UnreadableModelError(ModelError):
    """What was given as a model is not an ONNX file."""


class EmptyModelError(UnreadableModelError):
    """A model's file has no bytes."""


class UndefinedTensorError(ModelError):
    """A model reads a tensor that nothing in it defines."""


class UnsupportedError(ModelError, NotImplementedError):
    """A model uses an operator, attribute or type that jitnet does not implement."""


class InputError(JitnetError, ValueError):
    """A model was given inputs, or asked for outputs, that it does not have."""


def out_of_memory(error: MemoryError) -> OutOfMemoryError:
    """Convert Python's or numpy's MemoryError to jitnet's."""
    if isinstance(error, OutOfMemoryError):
        return error
    return OutOfMemoryError(f"the host is out of memory. {error}".strip())
