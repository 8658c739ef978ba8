"""Tiny random models of Transformers' architectures, and inputs for them.

One set of rules shrinks every configuration. Some architectures do not fit those rules, and raise.
"""

import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

# An architecture is taken with the first of these heads that it has.
HEADS = {
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSpeechSeq2Seq": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForCTC": modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES,
    "AutoModelForImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForObjectDetection": modeling_auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES,
    "AutoModel": modeling_auto.MODEL_MAPPING_NAMES,
}
SIZES = {
    32: "hidden_size d_model n_embd embed_dim dim embedding_size embedding_dim emb_dim word_embed_proj_dim "
    "projection_dim encoder_hidden_size decoder_hidden_size output_hidden_size out_hidden_size pooler_hidden_size "
    "attention_hidden_size embed_dims expert_hidden_size",
    64: "intermediate_size ffn_dim d_ff n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size ffn_hidden_size d_inner dff intermediate_size_mlp",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_encoder_layers "
    "num_decoder_layers depth num_attention_heads num_heads n_head n_heads num_key_value_heads num_kv_heads "
    "encoder_attention_heads decoder_attention_heads num_experts_per_tok moe_topk",
    16: "head_dim d_kv d_head v_head_dim kv_lora_rank q_lora_rank kv_channels",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    1: "n_group topk_group first_k_dense_replace",
    256: "vocab_size max_position_embeddings n_positions vocab_size_per_layer_input decoder_vocab_size",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
MOST_ELEMENTS = 40_000_000


def architectures():
    return sorted({name for names in HEADS.values() for name in names})


def auto_class(architecture):
    return getattr(transformers, next(head for head, names in HEADS.items() if architecture in names))


def shrunk(settings):
    return {name: shrunk_value(name, value) for name, value in settings.items()}


def shrunk_value(name, value):
    if isinstance(value, dict) and name.endswith("_config"):
        return shrunk(value)
    if type(value) is int and name in SIZE_OF:
        return min(value, SIZE_OF[name])
    if type(value) is int and name.endswith(("_token_id", "_token_index")) and value >= SIZE_OF["vocab_size"]:
        return 200 + len(name)
    if isinstance(value, list) and name.endswith(("layer_types", "layers_block_type", "no_rope_layers")):
        return [value[0], value[-1]]
    if isinstance(value, list) and name in ("eos_token_id", "suppress_tokens", "begin_suppress_tokens"):
        return [2]
    return [1] * len(value) if isinstance(value, list) and name == "depths" else value


def build(architecture):
    """Every weight differs from its initial value, and so does the generation config, so that losing any shows."""
    kind = transformers.CONFIG_MAPPING[architecture]
    config = kind.from_dict(shrunk(kind().to_dict()))
    with torch.device("meta"):
        sketch = auto_class(architecture).from_config(config)
    if sum(each.numel() for each in (*sketch.parameters(), *sketch.buffers())) > MOST_ELEMENTS:
        raise ValueError("it is still large")
    model = auto_class(architecture).from_config(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                noise = torch.randn_like(tensor) * 0.02
                tensor.add_(noise.abs() if name.endswith("running_var") else noise)
    if model.can_generate():
        model.generation_config.repetition_penalty = 1.5
    return model


def inputs_for(model):
    generator = torch.Generator().manual_seed(1)
    config, accepted = model.config, inspect.signature(model.forward).parameters

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(model.dtype)

    def image(its):
        size = getattr(its, "image_size", None) or 64
        return noise(1, getattr(its, "num_channels", 3), *(size if isinstance(size, list | tuple) else (size, size)))

    tokens = torch.randint(3, 30, (1, 8), generator=generator)
    first = model.main_input_name
    if first == "pixel_values":
        inputs = {first: image(config)}
    elif first == "input_values":
        inputs = {first: noise(1, 4000)}
    elif first == "input_features":
        inputs = {first: noise(1, config.num_mel_bins, 2 * config.max_source_positions)}
    else:
        inputs = {"input_ids": tokens}
        if "pixel_values" in accepted and not model.can_generate():
            inputs["pixel_values"] = image(getattr(config, "vision_config", config))
    if config.is_encoder_decoder and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = tokens[:, :3]
    return inputs
