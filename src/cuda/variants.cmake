# Every GPU kernel. From this list the build makes the JOB_ constants, compiles each variant and
# fills the table in which the planners look. A head size is a bucket: it also serves the smaller
# sizes down to the next one. SCORE_MODS 1 takes masks, biases, softcap, ALiBi and dropout,
# and a name such as alibi takes that alone.
# PREPARED_MASKS says which of a job's variants take a prepared mask, and BIAS_GRIDS whether its
# score mods read a table in a grid.

ak_job(copy_rows runtime/copy_rows.cu any)
ak_variants(copy_rows)

set(single_mods bias alibi softcap dropout)

# ---- Attention: what both passes launch first ----

foreach(job list_tiles tile_bias trim_keys)
  ak_job(${job} attention/${job}.cu any)
  ak_variants(${job})
endforeach()

foreach(step RESET CELLS WORDS ORDER) # in the order of mask_step
  string(TOLOWER ${step} name)
  ak_job(prepare_mask_${name} attention/mask/prepare.cu any STEP=${step}_STEP)
  ak_variants(prepare_mask_${name})
endforeach()

# ---- Attention forward ----

ak_job(sm80_forward attention/forward/sm80.cu sm80 PREPARED_MASKS=SCORE_MODS BIAS_GRIDS=1)
ak_job(sm80_doubled_forward attention/forward/sm80.cu sm80 DOUBLED=1)
ak_job(sm90_forward attention/forward/sm90.cu sm90)
ak_job(sm90_masked_forward attention/forward/sm90.cu sm90 PREPARED_MASKS=1)
ak_job(sm90_gather_forward attention/forward/sm90.cu sm90 KEY_LOADS=GATHERED)
ak_job(sm90_8_bit_forward attention/forward/sm90.cu sm90 KEY_LOADS=WIDENED)
ak_job(sm90_sliced_forward attention/forward/sliced.cu sm90 SLICED=1)
ak_job(sm100_forward attention/forward/sm100.cu sm100)
ak_job(sm90_short_forward attention/forward/short.cu sm90)
ak_job(few_queries_forward attention/forward/few_queries.cu any)
ak_job(combine attention/forward/combine.cu any)

ak_variants(sm80_forward MATH f16 bf16 HEAD_SIZES 32 64 96 128 192 256)
ak_variants(sm80_forward MATH f32 tf32 HEAD_SIZES 32 64 128)
ak_variants(sm80_forward MATH f32 HEAD_SIZES 256)
ak_variants(sm80_forward MATH f16 bf16 f32 HEAD_SIZES 64 128 256 SCORE_MODS 1)
ak_variants(sm80_forward MATH tf32 HEAD_SIZES 64 128 SCORE_MODS 1)
ak_variants(sm80_doubled_forward MATH f16 bf16 HEAD_SIZES 96 128 256)
ak_variants(sm90_forward MATH f16 bf16 HEAD_SIZES 64 96 128 192 256 SCORE_MODS 0 1)
ak_variants(sm90_forward MATH f16 bf16 HEAD_SIZES 64 128 SCORE_MODS ${single_mods})
ak_variants(sm90_forward MATH f16 bf16 HEAD_SIZES 32 SCORE_MODS bias)
ak_variants(sm90_forward MATH f16 bf16 HEAD_SIZES 192/128)
ak_variants(sm90_sliced_forward MATH f16 bf16 HEAD_SIZES 192 256)
ak_variants(sm90_sliced_forward MATH f16 bf16 HEAD_SIZES 256 SCORE_MODS 1)
ak_variants(sm90_masked_forward MATH f16 bf16 HEAD_SIZES 64 128 256)
ak_variants(sm90_gather_forward sm90_8_bit_forward MATH f16 bf16 HEAD_SIZES 64 128 256 SCORE_MODS 0 1)
ak_variants(sm100_forward MATH f16 bf16 HEAD_SIZES 64 128)
ak_variants(sm90_short_forward MATH f16 bf16 tf32 HEAD_SIZES 32)
ak_variants(sm90_short_forward MATH f16 bf16 tf32 HEAD_SIZES 64 128 SCORE_MODS 0 1)
ak_variants(sm90_short_forward MATH f16 bf16 HEAD_SIZES 192 256 SCORE_MODS 0 1)
ak_variants(sm90_short_forward MATH f16 bf16 HEAD_SIZES 32 SCORE_MODS 1)
ak_variants(sm90_short_forward MATH f16 bf16 HEAD_SIZES 32 64 SCORE_MODS bias dropout)
ak_variants(few_queries_forward MATH f16 bf16 HEAD_SIZES 32 64 128 SCORE_MODS 1)
ak_variants(combine MATH f16 bf16 f32)

# ---- Attention backward. It recomputes the forward's scores, so it has TF32 wherever that has. ----

foreach(pass Q KV K V)
  string(TOLOWER ${pass} name)
  ak_job(sm80_backward_${name} attention/backward/sm80.cu sm80 PASS=PASS_${pass}
         PREPARED_MASKS=SCORE_MODS BIAS_GRIDS=1)
  if(pass MATCHES "Q|KV")
    ak_job(sm90_backward_${name} attention/backward/sm90.cu sm90 PASS=PASS_${pass})
    ak_job(sm90_sliced_backward_${name} attention/backward/sm90.cu sm90 PASS=PASS_${pass} SLICED=1)
  endif()
endforeach()
ak_job(sm80_fused_backward attention/backward/sm80_fused.cu sm80 PASS=PASS_KV
       PREPARED_MASKS=SCORE_MODS BIAS_GRIDS=1)
ak_job(sm80_convert_grad_q attention/backward/sm80_convert_grad_q.cu sm80 PREPARED_MASKS=1)
ak_job(sm90_stored_scores attention/backward/stored_scores.cu sm90)
ak_job(sm90_stored_gradients attention/backward/stored_gradients.cu sm90)
ak_job(sm90_fused_backward attention/backward/fused.cu sm90)
ak_job(sm90_masked_backward attention/backward/fused.cu sm90 PREPARED_MASKS=1)
ak_job(sm90_convert_grad_q attention/backward/convert_grad_q.cu sm90 PREPARED_MASKS=1)
ak_job(sm90_short_backward attention/backward/short.cu sm90)
ak_job(sm80_bias_gradient attention/backward/bias_gradient.cu sm80 PREPARED_MASKS=1 BIAS_GRIDS=1)
ak_job(prepare_backward attention/backward/prepare.cu any PREPARED_MASKS=1)
ak_job(split_lse attention/backward/split_lse.cu any PREPARED_MASKS=1 BIAS_GRIDS=1)
foreach(job sum_heads sum_terms convert_grad_bias)
  ak_job(${job} attention/backward/${job}.cu any)
endforeach()

# Wide 16-bit heads have no registers for both of the keys' gradients.
set(narrow sm80_backward_q sm80_backward_kv)
set(wide sm80_backward_q sm80_backward_k sm80_backward_v)
ak_variants(${narrow} MATH f16 bf16 HEAD_SIZES 32 64 96 128)
ak_variants(${narrow} MATH f32 tf32 HEAD_SIZES 32 64 128)
ak_variants(${narrow} MATH f16 bf16 f32 tf32 HEAD_SIZES 64 128 SCORE_MODS 1)
ak_variants(${narrow} MATH f32 HEAD_SIZES 256 SCORE_MODS 0 1)
ak_variants(${wide} MATH f16 bf16 HEAD_SIZES 192)
ak_variants(${wide} MATH f16 bf16 HEAD_SIZES 256 SCORE_MODS 0 1)

ak_variants(sm80_fused_backward sm80_convert_grad_q MATH f16 bf16 HEAD_SIZES 64 128 256)
ak_variants(sm80_fused_backward MATH f16 bf16 HEAD_SIZES 64 128 256 SCORE_MODS 1)

ak_variants(sm90_backward_q sm90_backward_kv MATH f16 bf16 HEAD_SIZES 64 128 192 256 SCORE_MODS 0 1)
ak_variants(sm90_backward_q sm90_backward_kv MATH f16 bf16 HEAD_SIZES 192/128)
ak_variants(sm90_stored_scores MATH f16 bf16)
ak_variants(sm90_stored_gradients MATH f16 bf16 HEAD_SIZES 192 256)
set(sliced sm90_sliced_backward_q sm90_sliced_backward_kv)
ak_variants(${sliced} MATH f16 bf16 HEAD_SIZES 192 256)
ak_variants(${sliced} MATH f16 bf16 HEAD_SIZES 256 SCORE_MODS 1)
ak_variants(sm90_fused_backward sm90_masked_backward sm90_convert_grad_q
            MATH f16 bf16 HEAD_SIZES 64 128)
ak_variants(sm90_fused_backward MATH f16 bf16 HEAD_SIZES 64 SCORE_MODS 1) # 128 serialises
ak_variants(sm90_fused_backward MATH f16 bf16 HEAD_SIZES 64 128 SCORE_MODS ${single_mods})
ak_variants(sm90_short_backward MATH f16 bf16 tf32 HEAD_SIZES 32)
ak_variants(sm90_short_backward MATH f16 bf16 HEAD_SIZES 32 SCORE_MODS 1)
ak_variants(sm90_short_backward MATH f16 bf16 HEAD_SIZES 32 64 SCORE_MODS bias dropout)
ak_variants(sm90_short_backward MATH f16 bf16 tf32 HEAD_SIZES 64 128 SCORE_MODS 0 1)

ak_variants(sm80_bias_gradient MATH f16 bf16 f32 HEAD_SIZES 64 128 256 SCORE_MODS 1)
ak_variants(sm80_bias_gradient MATH tf32 HEAD_SIZES 64 128 SCORE_MODS 1)
ak_variants(split_lse MATH f16 bf16 f32 HEAD_SIZES 64 128 256 SCORE_MODS 0 1)
ak_variants(split_lse MATH f32 HEAD_SIZES 32) # as sm80's, whose float32 sums differ at 64
ak_variants(split_lse MATH tf32 HEAD_SIZES 128 SCORE_MODS 0 1)
ak_variants(split_lse MATH f16 bf16 HEAD_SIZES 128 SCORE_MODS alibi softcap)
ak_variants(prepare_backward sum_heads MATH f16 bf16 f32)
ak_variants(sum_terms convert_grad_bias)

# ---- Decoding and merging ----

ak_job(decode attention/decode/decode.cu any DETERMINISTIC=0)
ak_job(decode_deterministic attention/decode/decode.cu any DETERMINISTIC=1)
ak_job(append attention/decode/append.cu any QUANTISES=0)
ak_job(append_8_bit attention/decode/append.cu any QUANTISES=1)
ak_job(serve attention/serve/serve.cu any CACHE_FORMAT=AK_ABSENT)
ak_job(serve_e4m3 attention/serve/serve.cu any CACHE_FORMAT=AK_E4M3)
ak_job(serve_int8 attention/serve/serve.cu any CACHE_FORMAT=AK_I8)
ak_job(serve_sliced attention/serve/serve.cu any CACHE_FORMAT=AK_ABSENT SLICED=1)
ak_job(serve_sliced_e4m3 attention/serve/serve.cu any CACHE_FORMAT=AK_E4M3 SLICED=1)
ak_job(serve_sliced_int8 attention/serve/serve.cu any CACHE_FORMAT=AK_I8 SLICED=1)
ak_job(serve_latent attention/serve/latent.cu sm90)
ak_job(schedule_step attention/serve/schedule.cu any)
ak_job(serve_combine attention/serve/combine.cu any)
ak_job(merge attention/merge/forward.cu any)
ak_job(merge_backward attention/merge/backward.cu any)

ak_variants(decode decode_deterministic MATH f16 bf16 HEAD_SIZES 64 128 256)
ak_variants(decode decode_deterministic MATH f16 bf16 HEAD_SIZES 128 256 SCORE_MODS 1)
ak_variants(decode decode_deterministic MATH f32 HEAD_SIZES 64 128 256 SCORE_MODS 1)
ak_variants(append MATH f16 bf16 f32 HEAD_SIZES 128 256 512)
ak_variants(append_8_bit MATH f16 bf16 HEAD_SIZES 128 256 512)
ak_variants(serve MATH f16 bf16 f32 HEAD_SIZES 64 128 256)
ak_variants(serve_e4m3 serve_int8 MATH f16 HEAD_SIZES 64 128 256) # for bf16 queries too
ak_variants(serve_sliced MATH f16 bf16 f32 HEAD_SIZES 128)
ak_variants(serve_sliced_e4m3 serve_sliced_int8 MATH f16 HEAD_SIZES 128)
ak_variants(serve_latent MATH f16 bf16 HEAD_SIZES 128)
ak_variants(serve_combine HEAD_SIZES 64 128 256)
ak_variants(schedule_step merge merge_backward)

# ---- Windows. A family's jobs are in the order of window_pass. ----

foreach(pass FORWARD Q KV K V)
  string(TOLOWER ${pass} name)
  ak_job(sm80_window_${name} window/sm80.cu sm80 PASS=WINDOW_${pass})
endforeach()
foreach(pass FORWARD Q KV)
  string(TOLOWER ${pass} name)
  ak_job(sm90_window_${name} window/sm90.cu sm90 PASS=WINDOW_${pass})
  ak_variants(sm80_window_${name} MATH f16 bf16 f32 HEAD_SIZES 32 64 128)
  ak_variants(sm90_window_${name} MATH f16 bf16 HEAD_SIZES 32 64 128)
endforeach()
ak_job(window_split_lse window/split_lse.cu any)

ak_variants(sm80_window_forward sm80_window_q sm80_window_k sm80_window_v
            MATH f16 bf16 f32 HEAD_SIZES 256)
ak_variants(window_split_lse MATH f16 bf16 f32 HEAD_SIZES 64 256)
ak_variants(window_split_lse MATH f32 HEAD_SIZES 32)

# ---- Jagged tensors ----

foreach(job map_elements map_regions map_vectors offsets prepend softmax
            product_large product_small product_small_simple split_k_product split_k_combine)
  ak_job(jagged_${job} jagged/${job}.cu any)
endforeach()

ak_variants(jagged_map_elements jagged_map_regions jagged_map_vectors MATH f16 bf16 f32 any)
ak_variants(jagged_offsets jagged_prepend jagged_split_k_combine)
ak_variants(jagged_softmax MATH f16 bf16 f32)
# The head size makes a shared-memory row 128 bytes. The small GEMM has rows of its own.
set(products jagged_product_large jagged_product_small jagged_product_small_simple)
ak_variants(${products} jagged_split_k_product MATH f16 bf16 HEAD_SIZES 64)
ak_variants(${products} jagged_split_k_product MATH f32 HEAD_SIZES 32)
ak_variants(${products} MATH tf32 HEAD_SIZES 32)
