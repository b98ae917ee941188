"""Compares transformers' `generate_batch` with its `generate`."""

from unittest import mock

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from attnkit.transformers import _paged


def assert_batch_matches_generate(ours, eager, prompts, **changes):
    """With small pages, long prompts in chunks, and requests that wait. Names what it called."""
    page = "page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size"
    sizes = {page: 16, "num_blocks": 64, "max_batch_tokens": 24, "max_requests_per_batch": 3}
    greedy = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": -1}
    with (
        mock.patch.object(_paged, "attention", wraps=_paged.attention) as attention,
        mock.patch.object(_paged, "decode", wraps=_paged.decode) as decode,
    ):
        results = ours.generate_batch(
            prompts,
            GenerationConfig(**greedy),
            continuous_batching_config=ContinuousBatchingConfig(**sizes, **changes),
            progress_bar=False,
        )
    for prompt, result in zip(prompts, results.values(), strict=True):
        tokens = eager.generate(torch.tensor([prompt], device=eager.device), **greedy)
        assert result.error is None
        assert result.generated_tokens == tokens[0, len(prompt) :].tolist()
    return {name for name, spy in [("attention", attention), ("decode", decode)] if spy.called}
