"""llama.cpp as a peer: a transformers model's weights in its format, and its own benchmark program.

Build `llama-bench` for this CPU, with `-DGGML_NATIVE=ON`. A generic build is several times slower.
"""

import json
import subprocess
from pathlib import Path

import torch


def write_model(model: torch.nn.Module, path: Path) -> None:
    """Takes a Llama in bfloat16. The file has no vocabulary, and is good only for timing."""
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        own_name, weight = names.get_name(name, try_suffixes=(".weight",)), weight.detach()
        if weight.ndim == 1:
            writer.add_tensor(own_name, weight.float().numpy())
        else:
            writer.add_tensor(
                own_name, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds(program: str, model: Path, prompt: int, steps: int, threads: int) -> list[float]:
    """Gives what the prompt takes, and what the decode steps take, after a run to warm up."""
    options = {"-m": model, "-p": prompt, "-n": steps, "-t": threads, "-r": 1, "-o": "json"}
    arguments = [str(each) for pair in options.items() for each in pair]
    output = subprocess.run([program, *arguments], capture_output=True, check=True).stdout
    return [test["avg_ns"] / 1e9 for test in json.loads(output)]
