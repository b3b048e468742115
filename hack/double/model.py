"""A Llama's parameters, named, fused and described as vLLM has them."""

import hashlib
import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Model:
    def __init__(self, folder: Path, device: torch.device):
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = {
            name: tensor.clone()
            for path in folder.glob("*.safetensors")
            for name, tensor in load_file(path, str(device)).items()
        }
        self.dtype = self.tensors["model.norm.weight"].dtype

    def checksums(self) -> dict[str, str]:
        checksums = {}
        for name, parts in self._parameters().items():
            digest = hashlib.sha256()
            for part in parts:
                digest.update(part.cpu().view(-1).view(torch.uint8).numpy())
            checksums[f"dp0:pp0:pcp0:tp0:{name}"] = digest.hexdigest()
        return checksums

    def tree(self) -> str:
        lines, open_path = ["Model()("], []
        modules = {
            n.removesuffix(".weight"): self._describe(n, p)
            for n, p in self._parameters().items()
            if not n.endswith("_scale")
        }
        heads, kv_heads = self.config["num_attention_heads"], self.config["num_key_value_heads"]
        size = self.config["hidden_size"] // heads
        for path in [path for path in modules if path.endswith("qkv_proj")]:
            attention = f"Attention(head_size={size}, num_heads={heads}, num_kv_heads={kv_heads})"
            modules[path.replace("qkv_proj", "attn")] = attention
        for path, description in sorted(modules.items()):
            *parents, leaf = path.split(".")
            for depth, parent in enumerate(parents):
                if open_path[: depth + 1] != parents[: depth + 1]:
                    lines.append(f"{'  ' * (depth + 1)}({parent}): Module()(")
            lines.append(f"{'  ' * (len(parents) + 1)}({leaf}): {description}")
            open_path = parents
        return "\n".join(lines)

    def _parameters(self) -> dict[str, list[torch.Tensor]]:
        parameters = {}
        for name, tensor in self.tensors.items():
            for fused, parts in _FUSED.items():
                if match := re.search("|".join(parts), name):
                    joined = [self.tensors[name.replace(match[0], part)] for part in parts]
                    parameters[name.replace(match[0], fused)] = joined
                    break
            else:
                parameters[name] = [tensor]
        return parameters

    def _describe(self, name: str, parts: list[torch.Tensor]) -> str:
        rows, columns = sum(len(part) for part in parts), parts[0].shape[-1]
        if "norm" in name:
            return f"RMSNorm(hidden_size={rows}, eps={self.config['rms_norm_eps']})"
        if "_proj" not in name:
            sizes = f"org_vocab_size={rows}, num_embeddings_padded={rows}"
            return f"VocabParallelEmbedding(embedding_dim={columns}, {sizes}, tp_size=1)"
        split = "gather_output=False" if len(parts) > 1 else "reduce_results=True"
        split += ", quant=fp8" if parts[0].dtype == torch.float8_e4m3fn else ""
        return f"Linear(in_features={columns}, output_features={rows}, tp_size=1, {split})"
