"""Libraries look for this package to tell whether FlashAttention-3 is installed."""

__version__ = "3.0.0"
