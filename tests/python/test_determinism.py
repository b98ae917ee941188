"""The drop-ins' ways of asking that a sample's bits do not depend on its batch."""

import torch

from attnkit.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from reference import inputs, results


def test_26_varlen_alone_and_beside_short_sequences(device):
    tensors = [x[0] for x in inputs(device, torch.bfloat16, batch=1, lq=4700, lk=4700)]

    def first_sample(*ends):
        offsets = torch.tensor([0, *ends], device=device, dtype=torch.int32)

        def attend(q, k, v):
            options = {"causal": True, "deterministic": True}
            return flash_attn_varlen_func(q, k, v, offsets, offsets, 700, 700, **options)[:700]

        return [x[:700] for x in results(attend, [x[: ends[-1]] for x in tensors])]

    assert all(map(torch.equal, first_sample(700), first_sample(*range(700, 4701, 20))))


def test_27_one_split_in_any_batch_and_capacity(device):
    q, k, v = inputs(device, torch.bfloat16, batch=64, lq=1, lk=2048, kv_heads=1, size=128)
    lengths = torch.randint(2048, (64,), device=device, dtype=torch.int32)
    together = flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, num_splits=1)
    for b, n in enumerate(lengths.tolist()):
        alone = q[b, None], k[b, None, :n], v[b, None, :n]
        assert torch.equal(flash_attn_with_kvcache(*alone, num_splits=1)[0], together[b])
