"""For peers_language.py: each folder's KL from the original, over all tokens and all words."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.no_grad()
def main() -> None:
    task = json.loads(sys.argv[1])
    chunks, length = task["chunks"], task["length"]
    tokenizer = AutoTokenizer.from_pretrained(task["original"])
    original, *models = (
        AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32)
        for each in (task["original"], *task["models"])
    )
    means = torch.zeros(len(models), len(task["texts"]))
    for column, path in enumerate(task["texts"]):
        ids = tokenizer(Path(path).read_text("utf-8"), verbose=False).input_ids
        for row in torch.tensor(ids[: chunks * length]).view(chunks, 1, length):
            wanted = original(row, use_cache=False).logits.log_softmax(2)
            for number, model in enumerate(models):
                found = model(row, use_cache=False).logits.log_softmax(2)
                means[number, column] += (wanted.exp() * (wanted - found)).sum(2).mean() / chunks
    assert "automl" not in sys.modules
    Path(sys.argv[2]).write_text(json.dumps(means.tolist()))


if __name__ == "__main__":
    main()
