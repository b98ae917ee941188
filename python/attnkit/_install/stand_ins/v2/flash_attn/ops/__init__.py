"""flash-attn's other kernels, of which attnkit has only the rotation."""
