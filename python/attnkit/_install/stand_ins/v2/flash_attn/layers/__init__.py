"""flash-attn's layers, of which attnkit has only the rotary functions."""
