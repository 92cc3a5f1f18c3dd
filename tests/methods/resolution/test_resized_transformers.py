"""Vision transformers at a smaller input size."""

import pytest
import torch
import transformers
from building import build, evaluator_of, noise
from token_models import PICTURE, SIZES, of_transformers, pictures, vit
from torch import nn

from automl.analysis.counting import count_flops
from automl.data.batch import tensors_in
from automl.export.weights_file import dump_weights, restore_weights, weight_bytes
from automl.models.cloning import clone_model


def classifier(name, config):
    return of_transformers(f"{name}ForImageClassification", config, **PICTURE)


def clip():
    towers = {"vision_config": {**SIZES, **PICTURE}}
    return transformers.CLIPForImageClassification(transformers.CLIPConfig(**towers)).eval()


@pytest.mark.parametrize(
    "model",
    [
        vit,
        lambda: vit(no_embed_class=True, reg_tokens=2),
        lambda: classifier("ViT", "ViTConfig"),
        clip,
    ],
)
@torch.no_grad()
def test_it_runs_beside_the_other_methods_and_is_stored_and_undone(model):
    methods, original = ["resolution", "channels", "tokens", "bits"], model()
    with torch.enable_grad():
        evaluator = evaluator_of(
            clone_model(original), pictures(), compress=methods, tokens={"merge": True}
        )
    space, images = evaluator.workload.space, pictures(3).tensors[0]
    assert space.slots[0].values.tolist() == [12, 16, 20, 24]
    values = [slot.values[len(slot.values) // 2 - 1] for slot in space.slots]
    built, cost = build(evaluator, values, "cached")[0], space.cost(values)
    assert cost["flops"] == count_flops(built, evaluator.workload.example)
    assert cost["bytes"] >= weight_bytes(built)
    loaded = clone_model(original)
    for each in (built, original):
        restore_weights(loaded, dump_weights(each))
        torch.testing.assert_close(tensors_in(loaded(images)), tensors_in(each(images)))


def test_each_patch_gets_the_position_of_its_place_in_the_whole_image():
    model = vit(img_size=(24, 36))
    places = torch.cartesian_prod(*((torch.arange(n) + 0.5) / n for n in (6, 9)))
    model.pos_embed = nn.Parameter(torch.cat([torch.ones(1, 2), places]).repeat(1, 1, 16))
    evaluator = evaluator_of(model, noise(3, 24, 36, count=64), compress=["resolution"])
    table = build(evaluator, [16], "none")[0].pos_embed[0, :, :2]
    wanted = torch.cartesian_prod(*((torch.arange(n) + 0.5) / n for n in (4, 6)))
    torch.testing.assert_close(table, torch.cat([torch.ones(1, 2), wanted]), atol=0.02, rtol=0)
