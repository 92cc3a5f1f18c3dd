"""Depth as a method: its slots, its costs among the other methods', and its repair."""

import numpy as np
import pytest
import torch
from building import build, divergence, evaluator_of, noise, space_of
from tiny_hf import reviews, save_classifier, save_language_model, write_reviews

import automl
from automl.analysis.counting import count_flops, count_params
from automl.errors import InputError
from automl.export.weights_file import weight_bytes
from automl.zoo import catalog


def resnet():
    torch.manual_seed(0)
    return catalog.build("resnet20").eval()


def images():
    return noise(3, 8, 8, count=100)


@pytest.mark.parametrize("kind", ["convolutions", "attention"])
def test_costs_are_exact_beside_the_other_methods(kind, tmp_path):
    model, data = resnet(), images()
    if kind == "attention":
        model, data = str(save_classifier(tmp_path)), write_reviews(tmp_path / "r.tsv", 100)
    methods = ["channels", "depth", "sparsity", "bits"]
    evaluator = evaluator_of(model, data, compress=methods, bits={"activations": 8})
    space, random = evaluator.workload.space, np.random.default_rng(0)
    depth = [index for index, slot in enumerate(space.slots) if slot.method == "depth"]
    for odd in (0, 1):
        values = np.array([random.choice(slot.values) for slot in space.slots])
        values[depth] = (np.arange(len(depth)) + odd) % 2
        built, cost = build(evaluator, values, "sequential")[0], space.cost(values)
        assert cost["flops"] == count_flops(built, evaluator.workload.example)
        assert (cost["params"], cost["bytes"]) == (count_params(built), weight_bytes(built))


def test_later_layers_stand_in_for_a_removed_block():
    evaluator = evaluator_of(resnet(), noise(3, 8, 8), compress=["depth"])
    values = [int(slot.name != "layer2.1") for slot in evaluator.workload.space.slots]
    assert divergence(evaluator, values, "sequential") < 0.3 * divergence(evaluator, values, "none")


def test_a_language_model_that_lost_its_first_attention_loads_and_generates(tmp_path):
    text, run = tmp_path / "train.txt", tmp_path / "run"
    text.write_text("\n".join(review for review, _ in reviews(600)))
    model = str(save_language_model(tmp_path / "model"))
    settings = {"compress": ["depth"], "export": {"formats": []}, "progress": False}
    automl.apply(model, [0, 1], data=text, out=run, **settings)
    loaded, prompt = automl.load(run), torch.tensor([[8, 9, 10]])
    assert not list(loaded.transformer.h[0].attn.parameters())
    options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    cached, plain = (loaded.generate(prompt, use_cache=each, **options) for each in (True, False))
    torch.testing.assert_close(cached.logits, plain.logits)


def test_pins_fix_slots():
    pins = {"layer1.*": 1, "layer3.2": 0}
    space = space_of(resnet(), images(), compress=["depth"], depth={"pins": pins})[0]
    assert [slot.values.tolist() for slot in space.slots] == [*[[1]] * 3, *[[0, 1]] * 3, [0]]


def test_a_ratio_is_one_or_zero(tmp_path):
    ratios = [1, 0.5, 1, 1, 1, 1, 1]
    with pytest.raises(InputError, match=r"layer1\.1 is given 0\.5\. Give 1 to keep it, or 0"):
        automl.apply(resnet(), ratios, data=images(), compress=["depth"], out=tmp_path / "run")
