"""Shrink any architecture's default config, and keep each of its kinds of layer."""

import dataclasses

import transformers as hf

from tests.architectures.exceptions import CONFIGS

LAYERS = 4
_SIZES = {
    64: """hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim lru_width
        word_embed_proj_dim out_hidden_size text_hidden_size projection_dim projector_hidden_size
        input_embedding_size output_embedding_size attention_hidden_size encoder_hidden_size""",
    128: """intermediate_size ffn_dim d_ff dff d_inner dim_ff ffn_hidden_size decoder_ffn_dim
        encoder_ffn_dim mlp_dim dense_intermediate_size intermediate_size_mlp mamba_d_ssm""",
    32: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size
        moe_hidden_size share_expert_dim q_lora_rank kv_lora_rank o_lora_rank global_head_dim
        mamba_d_head mamba_head_dim mamba_headdim""",
    16: """head_dim d_head dim_head v_head_dim swa_head_dim index_head_dim linear_head_dim
        linear_key_head_dim linear_value_head_dim qk_head_dim kv_channels chunk_size
        mamba_chunk_size hidden_size_per_layer_input""",
    8: """sliding_window sliding_window_size attention_window_size attention_chunk_size rotary_dim
        qk_rope_head_dim qk_nope_head_dim mamba_d_state ssm_state_size state_size time_step_rank
        mamba_dt_rank""",
    4: """num_attention_heads num_heads n_head n_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_key_value_heads num_kv_heads swa_num_attention_heads
        swa_num_key_value_heads index_n_heads linear_num_heads linear_num_key_heads
        linear_num_value_heads mamba_n_heads mamba_num_heads num_experts num_local_experts
        n_routed_experts moe_num_experts""",
    2: "num_experts_per_tok moe_topk moe_k num_kv_shared_layers",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    1024: "max_position_embeddings n_positions max_seq_len",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth"


def small_config(model_type, tokenizer):
    default = hf.AutoConfig.for_model(model_type)
    return type(default)(**_fields(default, tokenizer, CONFIGS.get(model_type, {})))


def _fields(default, tokenizer, exceptions):
    is_text = hasattr(default, "vocab_size")
    depth = getattr(default, "num_hidden_layers", None)
    values = {field.name: vars(default).get(field.name) for field in dataclasses.fields(default)}
    by_layer = {
        name: value
        for name, value in values.items()
        if isinstance(value, list) and len(value) == depth and name.endswith(("type", "types"))
    }
    fields = _one_layer_of_each_kind(by_layer, LAYERS if is_text else 2)
    for name, value in values.items():
        if isinstance(value, hf.PreTrainedConfig):
            inner = CONFIGS.get(value.model_type, {}) | exceptions.get(name, {})
            fields[name] = type(value)(**_fields(value, tokenizer, inner))
        elif name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            fields[name] = getattr(tokenizer, name)
        elif name == "is_decoder":
            fields[name] = True
        elif name == "rope_parameters" and value and "mrope_section" in value:
            fields[name] = value | {"mrope_section": [2, 3, 3]}
        elif type(value) is not int or not value or default.__class__.__dict__.get(name, 0) is None:
            continue  # It is off, or follows from other fields.
        elif name in _DEPTHS.split():
            fields[name] = LAYERS if is_text else 2
        elif name.startswith(("vocab_size", "unpadded_vocab_size", "decoder_vocab_size")):
            fields[name] = len(tokenizer)
        elif name == "image_size" and type(values.get("patch_size")) is int:
            fields |= {name: 4 * values["patch_size"], "patch_size": values["patch_size"]}
        elif name in SIZES:
            fields[name] = SIZES[name]
    nested = {name for name, value in fields.items() if isinstance(value, hf.PreTrainedConfig)}
    return fields | {name: value for name, value in exceptions.items() if name not in nested}


def _one_layer_of_each_kind(by_layer, count):
    kinds = list(dict.fromkeys(zip(*by_layer.values(), strict=True)))
    kept = (kinds * count)[:count]
    return {name: [kind[place] for kind in kept] for place, name in enumerate(by_layer)}
