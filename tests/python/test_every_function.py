"""What must hold of every function and drop-in, and of each tensor that it takes."""

import inspect
import re

import pytest
import torch

import attnkit
from attnkit import flash_attn, flash_attn_3, flash_mla, ft_attention, jagged, natten, sll
from sll_cases import cases, draw


def calls():
    """A valid call of each function, by keyword, with every tensor that it reads."""
    randn, integers = torch.randn, lambda *x: torch.tensor(x)
    qkv = dict(zip("qkv", randn(3, 2, 4, 2, 16), strict=True))
    packed = dict(zip("qkv", randn(3, 8, 2, 16), strict=True))
    grid = dict(zip("qkv", randn(3, 2, 4, 4, 2, 16), strict=True))
    long_names = "query", "key", "value"
    offsets, blocks, pair = integers(0, 3, 8), integers(0, 9, 34), integers(1, 0)
    rows, squares = randn(8, 4), randn(34)
    in_rows, in_blocks = {"offsets": offsets}, {"block_offsets": blocks}
    slopes, mask = {"alibi_slopes": randn(2)}, randn(4, 4) > 0
    scores = {"bias": randn(4, 4), "mask": mask, "sinks": randn(2), **slopes}
    step = {**qkv, "k_cache": randn(2, 8, 2, 16), "v_cache": randn(2, 8, 2, 16), **slopes}
    step |= {"rotary_cos": randn(8, 2), "rotary_sin": randn(8, 2)}
    varlen = {
        "cu_seqlens_q": offsets,
        "cu_seqlens_k": offsets,
        "max_seqlen_q": 5,
        "max_seqlen_k": 5,
    }
    caches = {"k_cache": step["k_cache"], "v_cache": step["v_cache"]}
    paged = {
        "q": packed["q"],
        "k": step["k_cache"],
        "v": step["v_cache"],
        "block_table": pair[:, None],
    }
    weights = {"q_weights": rows, "k_weights": rows, "v_weights": rows}
    limited = {"offsets": offsets, "max_seq_len": 5}
    sdpa = dict(zip(long_names, randn(3, 2, 2, 4, 16), strict=True))
    lists = pair.expand(2, 4, 2)
    latent = {"q": qkv["q"], "k_cache": step["k_cache"], "head_dim_v": 8, "num_splits": None}
    latent |= {"tile_scheduler_metadata": None}
    table = {"block_table": pair[:, None], "cache_seqlens": pair}
    e4m3 = {name: latent[name].to(torch.float8_e4m3fn) for name in ("q", "k_cache")}
    listed = [
        (attnkit.attention, {**qkv, **scores, "key_begin": pair, "key_end": pair + 2,
                             "diagonal": pair, "dropout": 0.1, "dropout_seed": integers(1)}),
        (attnkit.attention, {**packed, "q_offsets": offsets, "k_offsets": offsets}),
        (attnkit.attention_backward, {**qkv, **scores, "grad_out": qkv["q"], "out": qkv["q"],
                                      "lse": randn(2, 2, 4), "grad_lse": randn(2, 2, 4)}),
        (attnkit.decode, {**step, "lengths": pair, "page_table": pair, "key_begin": pair,
                          "rotary_start": pair, "sinks": randn(2), "heads": pair}),
        (attnkit.decode, {**packed, **caches, "lengths": pair, "q_offsets": offsets,
                          "k_offsets": offsets, "slots": torch.arange(8) + 3,
                          "tree_mask": torch.arange(8), "out": randn(8, 2, 16)}),
        (attnkit.decode, {"q": qkv["q"], **caches, "qv": qkv["v"], "key_slots": lists}),
        (attnkit.window_attention, {**grid, "window": 3}),
        (attnkit.window_attention, {**qkv, "window": 3, "grid": torch.full((2, 2), 2)}),
        (attnkit.packed_window_attention, {**qkv, "r": 1, "dims": torch.full((2, 4), 1)}),
        (attnkit.scaled_dot_product_attention, {**sdpa, "attn_mask": mask}),
        (attnkit.scaled_dot_product_attention,
         {**sdpa, "key": randn(4, 16), "attn_mask": rows[:4]}),
        (attnkit.flex_attention, sdpa),
        (attnkit.flash_attn_fwd, {**qkv, "sm_scale": 1.0}),
        (natten.na2d, {**dict(zip(long_names, grid.values(), strict=True)), "kernel_size": 3}),
        (flash_attn.flash_attn_func, {**qkv, **slopes}),
        (flash_attn.flash_attn_kvpacked_func, {"q": qkv["q"], "kv": randn(2, 4, 2, 2, 16)}),
        (flash_attn.flash_attn_qkvpacked_func, {"qkv": randn(2, 4, 3, 2, 16)}),
        (flash_attn.flash_attn_varlen_func, {**packed, **varlen}),
        (flash_attn.flash_attn_varlen_kvpacked_func,
         {"q": packed["q"], "kv": randn(8, 2, 2, 16), **varlen}),
        (flash_attn.flash_attn_varlen_qkvpacked_func,
         {"qkv": randn(8, 3, 2, 16), "cu_seqlens": offsets, "max_seqlen": 5}),
        (flash_attn.flash_attn_with_kvcache,
         {**step, "cache_seqlens": pair, "cache_batch_idx": pair, "cache_leftpad": pair}),
        (flash_attn.flash_attn_with_kvcache,
         {**step, "cache_seqlens": pair, "block_table": pair[:, None]}),
        (flash_attn.flash_attn_varlen_func, {**paged, **varlen}),
        (flash_attn_3.flash_attn_func, qkv),
        (flash_attn_3.flash_attn_func, {**qkv, "attention_chunk": 2}),
        (flash_attn_3.flash_attn_qkvpacked_func, {"qkv": randn(2, 4, 3, 2, 16)}),
        (flash_attn_3.flash_attn_varlen_func, {**packed, **varlen, **slopes, "s_aux": randn(2)}),
        (flash_attn_3.flash_attn_varlen_func,
         {**paged, "cu_seqlens_q": offsets, "seqused_k": pair + 5, "out": randn(8, 2, 16)}),
        (flash_attn_3.flash_attn_with_kvcache,
         {**packed, **caches, "rotary_cos": randn(8, 2), "rotary_sin": randn(8, 2),
          "cache_seqlens": pair, "cache_batch_idx": pair, "cache_leftpad": pair,
          "cu_seqlens_q": offsets, "cu_seqlens_k_new": offsets, "rotary_seqlens": pair}),
        (flash_attn_3.flash_attn_varlen_func,
         {**paged, "cu_seqlens_q": offsets, "seqused_k": pair + 5, "q_v": packed["v"]}),
        (flash_mla.flash_mla_with_kvcache, {**latent, **table}),
        (flash_mla.flash_mla_with_kvcache,
         {**latent, **dict.fromkeys(table), "indices": lists, "topk_length": pair,
          "attn_sink": randn(2), "extra_k_cache": step["v_cache"],
          "extra_indices_in_kvcache": lists, "extra_topk_length": pair}),
        (flash_mla.flash_mla_with_kvcache_fp8,
         {**latent, **table, **e4m3, "descale_q": torch.ones(1), "descale_k": torch.ones(1)}),
        (flash_mla.flash_mla_sparse_fwd,
         {"q": packed["q"], "kv": randn(5, 1, 16), "indices": pair.expand(8, 1, 2), "sm_scale": 0.2,
          "d_v": 8, "attn_sink": randn(2), "topk_length": torch.arange(8) % 3}),
        (ft_attention.single_query_attention,
         {**{name: x[:, 0] for name, x in qkv.items()}, "k_cache": randn(2, 2, 4, 8, 4),
          "v_cache": randn(2, 2, 8, 16), "length_per_sample_": pair, "rotary_cos_": randn(2),
          "rotary_sin_": randn(2), "nnz_head_idx_": pair, "timestep": 1}),
        (jagged.offsets_from_lengths, {"lengths": pair, "widths": pair}),
        (jagged.pad, {"values": rows, **in_rows, "length": 5}),
        (jagged.unpad, {"dense": randn(2, 5, 4), **in_rows}),
        (jagged.prepend, {"first": rows[:2], "values": rows, **in_rows}),
        (jagged.add, {"x": rows, "dense": randn(2, 5, 4), **in_rows}),
        (jagged.softmax, {"x": rows, **in_rows}),
        (jagged.bmm, {"x": rows, "dense": randn(2, 4, 3), **in_rows}),
        (jagged.transposed_bmm, {"x": rows, "y": rows, **in_rows}),
        (jagged.dots, {"x": rows, "y": rows, **in_rows, **in_blocks, "y_offsets": offsets}),
        (jagged.block_bmm, {"blocks": squares, "y": rows, **in_rows, **in_blocks}),
        (jagged.block_softmax, {"blocks": squares, **in_blocks}),
        (jagged.block_multiply, {"blocks": squares, "factor": mask, **in_blocks}),
        (jagged.block_pad, {"blocks": squares, **in_blocks, "length": 5}),
        (jagged.differences, {"values": randn(8), **in_rows, "block_offsets": integers(0, 4, 20)}),
        (sll.jagged_flash_attention_basic, {**weights, **limited}),
        (sll.multi_head_jagged_flash_attention,
         {**{name: x[None] for name, x in weights.items()}, **limited}),
        (sll.jagged_dense_flash_attention,
         {**weights, "k_weights": randn(2, 4, 3), "attn_bias": randn(2, 5, 3), **limited}),
    ]  # fmt: skip
    for name, case in cases([3, 5], 5, "cpu").items():
        function = getattr(sll, name.split()[0])
        values = case.arguments(*draw(case, "cpu"))
        listed.append((function, inspect.signature(function).bind(*values).arguments))
    return listed


CALLS = calls()
each_call = pytest.mark.parametrize(
    ("function", "arguments"), CALLS, ids=[function.__name__ for function, _ in CALLS]
)


def tensors_of(function, arguments):
    """The sll operators do not read their lengths."""
    unread = "_lengths" if function.__module__.startswith("attnkit.sll") else ()
    return {
        name: x for name, x in arguments.items() if torch.is_tensor(x) and not name.endswith(unread)
    }


def test_the_list_is_complete():
    modules = attnkit, flash_attn, flash_attn_3, flash_mla, ft_attention, jagged, natten, sll
    public = {
        function
        for module in modules
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if name in getattr(module, "__all__", ())
        or (function.__module__ == module.__name__ and not name.startswith("_"))
    }
    others = {attnkit.merge, attnkit.check_faults, sll.register}
    others |= {attnkit.install, attnkit.uninstall, attnkit.call_counts}
    others |= {flash_attn_3.flash_attn_combine, flash_attn_3.get_scheduler_metadata}
    others |= {flash_mla.get_mla_metadata, flash_mla.get_mla_metadata_dense_fp8}
    assert public - others == {function for function, _ in CALLS}


@each_call
def test_a_wrong_dtype_is_named(function, arguments):
    """attnkit never takes float64. It takes the others, but not there."""
    function(**arguments)
    takes_any = {"attn_mask", "factor"}
    if function in (jagged.add, jagged.prepend, sll.jagged_dense_elementwise_add):
        takes_any |= {"dense", "values", "y"}
    if function in (sll.dense_jagged_cat_jagged_out, sll.jagged_dense_elementwise_mul_jagged_out):
        takes_any |= {"b", "y"}
    for name, x in tensors_of(function, arguments).items():
        other = torch.bool if x.is_floating_point() else torch.float32
        for dtype in torch.float64, torch.uint8 if name in takes_any else other:
            with pytest.raises(ValueError, match=f"^{re.escape(name)} has dtype"):
                function(**{**arguments, name: x.to(dtype)})


@each_call
def test_float64_throughout_names_an_argument(function, arguments):
    wide = {name: x.double() for name, x in tensors_of(function, arguments).items()}
    with pytest.raises(ValueError, match=f"^({'|'.join(wide)}) has dtype"):
        function(**{**arguments, **wide})


@each_call
def test_hard30_one_tensor_on_meta(function, arguments):
    tensors = tensors_of(function, arguments)
    floats = [name for name, x in tensors.items() if x.is_floating_point()]
    for name, x in tensors.items():
        changed = {**arguments, name: x.to("meta")}
        if floats == [name] or (function is jagged.offsets_from_lengths and name == "lengths"):
            assert function(**changed).is_meta  # beside real offsets, it asks for a shape
            continue
        words = "copy out of meta" if name == "dims" else f"^{name} is on meta"
        with pytest.raises((ValueError, NotImplementedError), match=words):
            function(**changed)


def test_merge_names_its_parts():
    out, lse = torch.randn(2, 4, 2, 16), torch.randn(2, 2, 4)
    for part in (
        (out.double(), lse),
        (out, lse.half()),
        (out.to("meta"), lse),
        (out, lse.to("meta")),
    ):
        for parts in [part, (out, lse)], [(out, lse), part]:
            with pytest.raises(ValueError, match=r"^parts\S* (has dtype|is on meta)"):
                attnkit.merge(*parts)


@each_call
def test_compiles_under_a_default_device(function, arguments):
    torch.compiler.reset()
    expected = function(**arguments)
    with torch.device("cpu"):
        actual = torch.compile(function, fullgraph=True, backend="eager")(**arguments)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
