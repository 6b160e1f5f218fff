"""What the general rules for a small config and a processor get wrong, by model type."""

from tests.tiny.families import multimodal_rope

_MROPE = {"rope_parameters": multimodal_rope()}
_HALF_MROPE = {
    "rope_parameters": multimodal_rope(mrope_section=[2, 1, 1], partial_rotary_factor=0.5)
}
_HEADS = {"head_dim": 16, "num_key_value_heads": 2}
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
_SECOND_IS_ATTENTION = {"attn_layer_period": 2, "attn_layer_offset": 1}
_LONG = {"text_config": {"max_position_embeddings": 8192}}
_VQ = {"base_channels": 32, "channel_multiplier": [1, 1], "latent_channels": 16}

CONFIGS = {
    "aya_vision": {"alignment_intermediate_size": 128},
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere2_vision": {"alignment_intermediate_size": 128},
    "blt": {"encoder_hash_byte_group_vocab": 64, "hidden_size_global": 64},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "chameleon": {"vocabulary_map": {"<image>": 3}, "vq_config": _VQ},
    "cohere_compass_text": {"rope_parameters": {"full_attention": multimodal_rope()}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2, **_EXPERTS},
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "dots3_note_text": {"swa_kv_lora_rank": 32, "swa_q_lora_rank": 32},
    "emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}, "vq_config": _VQ},
    "ernie4_5_vl_moe_text": {
        "rope_parameters": multimodal_rope(mrope_section=[3, 3, 2]),
        "moe_intermediate_size": [32, 32],
    },
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma4": {
        "vision_config": {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
        | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    },
    "glm4v_moe_text": _HALF_MROPE,
    "glm4v_text": _HALF_MROPE,
    "glm_ocr_text": _MROPE,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 8},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": _HEADS,
    "hunyuan_v1_moe": _HEADS,
    "hunyuan_vl_text": _HEADS,
    "internvl": {"vision_config": {"image_size": [56, 56]}},
    "jamba": _SECOND_IS_ATTENTION,
    "janus": {"vq_config": _VQ},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_vision_model": {
        "intermediate_size": 256,
        "projector_input_dim": 64,
        "projector_output_dim": 64,
        "vision_output_dim": 64,
    },
    "llava_next": _LONG,
    "llava_next_video": _LONG,
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "minicpmv4_6": {"insert_layer_id": 0},
    "minicpmv4_7": {"insert_layer_id": 0},
    "ministral": _HEADS,
    "mistral3": {"vision_config": {"head_dim": 16}},
    "mllama_text_model": {"cross_attention_layers": [1, 3]},
    "mllama_vision_model": {
        "num_global_layers": 1,
        "intermediate_layers_indices": [0],
        "vision_output_dim": 128,
    },
    "nemotron": _HEADS,
    "paddleocr_vl_text": _MROPE,
    "qwen2_5_omni_text": _MROPE,
    "qwen2_5_omni_thinker": {"vision_start_token_id": 3},
    "qwen2_5_vl_text": _MROPE,
    "qwen2_vl_text": _MROPE,
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 3},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
        "ngram_vocab_size_base": 512,
        "ple_layer_ids": [1],
    },
    "reformer": {
        "axial_pos_embds_dim": [32, 32],
        "attn_layers": ["local"] * 4,
        "local_attn_chunk_length": 16,
    },
    "step3p5": {"sliding_window": 8},
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 4},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}

_QWEN = {"markup": "{vision_start_token}{image_token}{vision_end_token}"}
_CLIP = {"num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
_TILES = {
    "images": {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}},
    "image_seq_len": 4,
}

PLACEHOLDERS = {"gemma3": "<image>", "llama4": "<|patch|>"}
"""The token that stands for image features, where that is not the processor's `image_token`."""

PROCESSORS = {
    "aya_vision": {"img_size": 56, "downsample_factor": 2, "images": {"max_patches": 4}},
    "cohere2_vision": {"images": {"max_patches": 4, "patch_size": 2}},
    "cosmos3_omni": {"like": "qwen3_vl"},
    "deepseek_vl": {"num_image_tokens": 16},
    "gemma3": {"image_seq_length": 4, "markup": "{boi_token}"},
    "gemma4": {"images": {"max_soft_tokens": 70}},
    "glm4v_moe": {"like": "glm4v"},
    "glm_ocr": {"like": "glm46v"},
    "glmga": {"like": "glm46v"},
    "granite_docling": _TILES,
    "idefics3": _TILES,
    "internvl": {"image_seq_length": 4, "markup": "{context_image_token}"},
    "janus": {"num_image_tokens": 16},
    "llama4": {"images": {"max_patches": 4}, "markup": "{fake_image_token}"},
    "llava": _CLIP,
    "llava_next": _CLIP,
    "llava_onevision": {"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
    "mistral3": {"spatial_merge_size": 2, "images": {"size": {"longest_edge": 112}}},
    "paligemma": {"images": {"image_seq_length": 16}},
    "qwen2_5_vl": _QWEN,
    "qwen2_vl": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": {"like": "qwen3_vl"},
    "smolvlm": _TILES,
    "vipllava": _CLIP,
}
"""`like` names a model type with the same processor, `images` has the image processor's settings,
and `markup` is what a chat template writes for an image. The rest goes to the processor.
"""
