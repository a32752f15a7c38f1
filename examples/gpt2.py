"""GPT-2 with its published weights, which the first run downloads.

pip install huggingface_hub 'tokenizers>=1'
autotune tune -- python examples/gpt2.py
autotune run --require 90% -- python examples/gpt2.py
autotune run --nearby -- python examples/gpt2.py "A prompt of another length"
"""

import argparse
import json
import sys
import time
from pathlib import Path

from huggingface_hub import hf_hub_download
from tinygrad import Device, Tensor, TinyJit, UOp, Variable
from tinygrad.nn.state import safe_load
from tokenizers import Tokenizer

PROMPT = (
    "The harbour town woke late that winter. Ice had closed the channel for a week, the ferry lay at its mooring, "
    "and the baker, who had run out of flour on Tuesday, was the first to say that somebody should"
)
CONTEXT = 256


class GPT2:
    def __init__(self, name: str) -> None:
        config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
        stored = safe_load(hf_hub_download(name, "model.safetensors"))
        self.weights = {
            key.removeprefix("transformer."): tensor.to(Device.DEFAULT).realize()
            for key, tensor in stored.items()
            if not key.endswith(".attn.bias")  # a stored causal mask
        }
        self.heads = config["n_head"]
        shape = 2, self.heads, CONTEXT, config["n_embd"] // self.heads
        self.caches = [Tensor.zeros(shape).contiguous().realize() for _ in range(config["n_layer"])]

    def next_token(self, tokens: Tensor, start: int | UOp = 0) -> Tensor:
        """The likeliest token after these, which begin at position `start`."""
        count = tokens.shape[0]
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][start : start + count]
        for index, cache in enumerate(self.caches):
            x = x + self.attend(self.norm(x, f"h.{index}.ln_1"), f"h.{index}.attn", cache, start)
            wide = self.linear(self.norm(x, f"h.{index}.ln_2"), f"h.{index}.mlp.c_fc").gelu().contiguous()
            x = (x + self.linear(wide, f"h.{index}.mlp.c_proj")).contiguous()
        return (self.norm(x[-1:], "ln_f") @ self.weights["wte.weight"].T).argmax(1).realize()

    def attend(self, x: Tensor, name: str, cache: Tensor, start: int | UOp) -> Tensor:
        count = x.shape[0]
        parts = self.linear(x, f"{name}.c_attn").contiguous().reshape(count, 3, self.heads, -1).permute(1, 2, 0, 3)
        cache[:, :, start : start + count].assign(parts[1:]).realize()
        keys, values = (cache[part, :, : start + count] for part in (0, 1))
        mixed = parts[0].scaled_dot_product_attention(keys, values, is_causal=count > 1)
        return self.linear(mixed.transpose(0, 1).reshape(count, -1), f"{name}.c_proj")

    def linear(self, x: Tensor, name: str) -> Tensor:
        return x.linear(self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def norm(self, x: Tensor, name: str) -> Tensor:
        return (x.layernorm() * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]).contiguous()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=12, help="how many to generate")
    parser.add_argument("--model", default="openai-community/gpt2")
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(hf_hub_download(args.model, "tokenizer.json")).compile()
    ids = tokenizer.encode(args.prompt).ids
    if not ids or not 1 <= args.tokens <= CONTEXT - len(ids):
        parser.error(f"a prompt of {len(ids)} tokens and {args.tokens} more: each must be 1 or more, {CONTEXT} in all")
    model = GPT2(args.model)
    step, began = TinyJit(model.next_token), time.perf_counter()
    made = [int(model.next_token(Tensor(ids)).item())]
    for position in range(len(ids), len(ids) + args.tokens - 1):
        made.append(int(step(Tensor(made[-1:]), Variable("start", 1, CONTEXT - 1).bind(position)).item()))
    print(tokenizer.decode(ids + made))
    print(f"{len(ids)} tokens read and {len(made)} made in {time.perf_counter() - began:.1f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
