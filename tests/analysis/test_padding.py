"""Texts that are scored in groups of like length."""

import pytest
import torch
from torch import nn

from automl.analysis.padding import run_by_length, runs_by_length, trimmed
from automl.data.batch import Batch


class Reader(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.table, self.pool, self.tokens = nn.Embedding(50, 4), pool, 0

    def forward(self, input_ids, attention_mask):
        self.tokens += input_ids.numel()
        return {"vectors": self.pool(self.table(input_ids), attention_mask.unsqueeze(2))}


def texts():
    mask = (torch.arange(40) <= torch.randperm(32)[:, None]).long()
    return {"input_ids": torch.randint(1, 50, mask.shape) * mask, "attention_mask": mask}


def test_outputs_keep_their_order_and_most_padding_is_never_run():
    model, inputs = Reader(lambda vectors, mask: (vectors * mask).sum(1)), texts()
    grouped = run_by_length(lambda each: model(**each), inputs)
    assert model.tokens == 8 * (8 + 16 + 24 + 32)
    torch.testing.assert_close(grouped, model(**inputs))
    assert runs_by_length(model, Batch(inputs))


@pytest.mark.parametrize(
    "pool",
    [
        lambda vectors, _: vectors.mean(1),
        lambda vectors, _: vectors,
        lambda vectors, _: vectors[:, 39],
    ],
)
def test_a_model_that_reads_its_padding_keeps_it(pool):
    assert not runs_by_length(Reader(pool), Batch(texts()))


def test_a_trimmed_batch_ends_with_its_longest_text_and_keeps_its_tags():
    model, inputs = Reader(lambda vectors, mask: (vectors * mask).sum(1)), texts()
    tags = torch.randint(0, 9, (32, 40))
    short = trimmed(Batch(inputs, tags))
    assert short.inputs["input_ids"].shape == (32, 32)
    assert torch.equal(short.target, tags[:, :32])
    torch.testing.assert_close(model(**short.inputs), model(**inputs))
