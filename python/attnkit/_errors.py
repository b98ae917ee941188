"""The exception for a bad argument."""


class ArgumentError(ValueError, RuntimeError):
    """A wrong shape, dtype, device or value. PyTorch and flash-attn raise RuntimeError for one."""
