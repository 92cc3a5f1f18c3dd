"""The inputs that files are timed on."""

import torch

from automl.data.batch import Batch
from automl.data.typical import tokens_in, typical_batches, unpadded


def test_texts_come_from_all_ranks_of_length_whatever_their_order():
    mask = (torch.arange(64) <= torch.arange(64)[:, None]).long()
    texts = Batch({"input_ids": 7 * mask, "attention_mask": mask}, torch.arange(64))
    batches = typical_batches(texts, 1)
    assert [tokens_in(each) for each in batches] == [5, 13, 21, 29, 37, 45, 53, 61]
    assert unpadded(batches[0]).inputs["input_ids"].tolist() == [[7] * 5]
    assert [len(each) for each in typical_batches(texts, 100)] == [100]


def test_one_batch_of_images_is_enough():
    images = torch.randn(40, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    [batch] = typical_batches(Batch(images), 2)
    assert torch.equal(batch.inputs, images[:2])
    assert batch.inputs.is_contiguous()
