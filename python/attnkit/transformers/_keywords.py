"""The keywords that reach the attention function and are not its parameters."""

from typing import Any

# fmt: off
IGNORED = {
    # What the mask or the offsets say already. Eager attention does not read these either.
    "is_causal", "sliding_window", "max_length_q", "max_length_k",
    # Meant for the cache.
    "cache", "cache_params", "cache_position", "past_key_values", "use_cache",
    # Meant for the loss, or the model's outputs.
    "ignore_index", "labels", "logits_to_keep", "num_items_in_batch", "output_hidden_states",
    "output_router_logits", "return_dict", "shift_labels",
    # Inputs of other layers, which tokenizers, processors and models pass on to all.
    "decoder_attention_mask", "decoder_input_ids", "decoder_inputs_embeds", "decoder_position_ids",
    "encoder_outputs", "grid_thw", "image_grid_thw", "image_sizes", "input_ids", "inputs_embeds",
    "interpolate_pos_encoding", "mm_token_type_ids", "position_embeddings", "seq_idx",
    "special_tokens_mask", "token_type_ids",
}
# fmt: on

REFUSED = {
    "output_attentions": "the weights are never formed",
    "block_indices": "there is no block-sparse selection",
}


def check(keywords: dict[str, Any]) -> None:
    """Raises for a keyword that may change the result. None asks for nothing."""
    for name, value in keywords.items():
        if name in IGNORED or value is None:
            continue
        if name not in REFUSED:
            raise NotImplementedError(
                f"it passes the unknown keyword {name}. If that cannot change the result, call "
                f"attnkit.transformers.register(ignored_keywords=[{name!r}])"
            )
        if value is not False:
            raise NotImplementedError(f"it passes {name}, but {REFUSED[name]}")
