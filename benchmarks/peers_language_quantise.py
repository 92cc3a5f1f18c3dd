"""For peers_language.py: AutoRound or llm-compressor's GPTQ, in an environment of their own.

Both round the blocks' linear layers to asymmetric 4 bits in groups of 64. The result is saved as
the float weights that their integers stand for, so that judging needs none of their kernels.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BITS, GROUP, SCALE_BITS = 4, 64, 16
ITERATIONS, BATCH = 200, 2
"""AutoRound's default iterations. Its default batch, 8 of 2,048 tokens, takes hours on a CPU."""


def samples_of(tokens: torch.Tensor, size: int) -> list[dict[str, torch.Tensor]]:
    return [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in tokens.split(size)
    ]


def auto_round(model: Any, tokenizer: Any, tokens: torch.Tensor) -> tuple[Any, str]:
    from auto_round import AutoRound

    tokenizer.pad_token = None  # Or it would take the end of each turn for padding.
    model, _ = AutoRound(
        model,
        tokenizer,
        bits=BITS,
        group_size=GROUP,
        sym=False,
        iters=ITERATIONS,
        dataset=samples_of(tokens, BATCH),
        nsamples=len(tokens),
        seqlen=tokens.shape[1],
        batch_size=BATCH,
        device_map="cpu",
        enable_torch_compile=False,
        low_cpu_mem_usage=False,
    ).quantize()
    return model, f"AutoRound, {ITERATIONS} iterations on {BATCH} x {tokens.shape[1]} tokens"


def gptq(model: Any, tokenizer: Any, tokens: torch.Tensor) -> tuple[Any, str]:
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    weights = {"num_bits": BITS, "symmetric": False, "strategy": "group", "group_size": GROUP}
    recipe = GPTQModifier(
        config_groups={"blocks": {"targets": ["Linear"], "weights": weights}},
        ignore=["lm_head"],
        actorder="weight",
    )
    loader = torch.utils.data.DataLoader(samples_of(tokens, 1), batch_size=None)
    model = oneshot(model=model, processor=tokenizer, dataset=loader, recipe=recipe)
    return model, "llm-compressor's GPTQ, activation order"


PEERS = {"autoround": auto_round, "gptq": gptq}


def main(name: str, source: str, tokens_file: str, out: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    tokens, started = torch.from_numpy(np.load(tokens_file)["tokens"]), time.monotonic()
    given = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    quantised, label = PEERS[name](*given, tokens)
    took = f"{time.monotonic() - started:.0f} s; {time.process_time():.0f} processor seconds"
    plain, count = AutoModelForCausalLM.from_pretrained(source), 0
    for path, layer in plain.named_modules():
        if isinstance(layer, torch.nn.Linear) and path != "lm_head":
            weight = quantised.get_submodule(path).weight.detach()
            levels = 1 + weight.reshape(-1, GROUP).sort().values.diff().count_nonzero(1)
            assert levels.max() <= 2**BITS, f"{name} did not quantise {path}."
            layer.weight.data, count = weight.to(layer.weight.dtype).clone(), count + weight.numel()
    plain.save_pretrained(out)
    size = count * (GROUP * BITS + SCALE_BITS + BITS) // (8 * GROUP)
    label += f", from {tokens.numel():,} tokens"
    Path(out, "made.json").write_text(json.dumps([label, size, took]))


if __name__ == "__main__":
    main(*sys.argv[1:])
