"""attnkit as an attention back end of vLLM, which finds `register` through an entry point."""

import warnings


def register() -> None:
    """Makes `--attention-backend ATTNKIT` and `ATTNKIT_MLA` available.

    vLLM calls this in all its processes, whichever back end the user has chosen. So it only adds
    names, imports nothing more, and does not fail under a vLLM that it does not know.
    """
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        add = AttentionBackendEnum.register
    except (ImportError, AttributeError):
        warnings.warn("this vLLM cannot name new back ends, so it lacks attnkit's", stacklevel=2)
        return
    for name, module in ("ATTNKIT", "backend"), ("ATTNKIT_MLA", "latent"):
        if name not in AttentionBackendEnum.__members__:
            add(name, f"attnkit.vllm.{module}.Backend")
