"""Write the donor in llama.cpp's 8-bit format, to time it beside the tuned path. Needs `pip install gguf`."""

import argparse
import json
from pathlib import Path
from typing import Any

import gguf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from stock import DONOR
from transformers import AutoConfig, AutoTokenizer


def finish(writer: Any, weights: dict[str, Any], names: Any) -> None:
    for key, value in weights.items():
        name, array = names.get_name(key, try_suffixes=(".weight", ".bias")), value.float().numpy()
        if array.ndim == 2 and "position" not in name:
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(name, gguf.quantize(array, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_text(path: Path, config: Any, weights: dict[str, Any]) -> None:
    writer, tokenizer = gguf.GGUFWriter(path, "llama"), AutoTokenizer.from_pretrained(DONOR)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
    added = tokenizer.added_tokens_decoder
    writer.add_token_types(
        [gguf.TokenType.CONTROL if i in added else gguf.TokenType.NORMAL for i in range(config.vocab_size)]
    )
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.convert_tokens_to_ids("<end_of_utterance>"))
    for key, value in weights.items():
        if ".q_proj." in key or ".k_proj." in key:  # llama.cpp rotates neighbouring channels, not the two halves
            weights[key] = value.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    finish(writer, weights, gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers))


def write_vision(path: Path, config: Any, weights: dict[str, Any]) -> None:
    writer, tower = gguf.GGUFWriter(path, "clip"), config.vision_config
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("idefics3")
    writer.add_vision_image_size(tower.image_size)
    writer.add_vision_patch_size(tower.patch_size)
    writer.add_vision_embedding_length(tower.hidden_size)
    writer.add_vision_feed_forward_length(tower.intermediate_size)
    writer.add_vision_projection_dim(config.text_config.hidden_size)
    writer.add_vision_block_count(tower.num_hidden_layers)
    writer.add_vision_head_count(tower.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(tower.layer_norm_eps)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_projector_scale_factor(config.scale_factor)
    writer.add_vision_use_gelu(True)
    finish(writer, weights, gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, tower.num_hidden_layers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a folder, for text.gguf and vision.gguf")
    (output := parser.parse_args().output).mkdir(parents=True, exist_ok=True)
    config, weights = AutoConfig.from_pretrained(DONOR), load_file(hf_hub_download(DONOR, "model.safetensors"))
    vision = {key: weights.pop(key) for key in list(weights) if "vision_model" in key or "connector" in key}
    write_text(output / "text.gguf", config.text_config, {k.replace("text_model.", ""): v for k, v in weights.items()})
    write_vision(output / "vision.gguf", config, vision)


if __name__ == "__main__":
    main()
