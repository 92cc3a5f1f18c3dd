"""Token merging: where it is offered, what it costs, and the models that it gives."""

import numpy as np
import pytest
import torch
from building import build, evaluator_of, space_of
from token_models import (
    PICTURE,
    OwnEncoder,
    Towers,
    bert,
    embedder,
    of_transformers,
    pictures,
    text_batch,
    texts,
    torchvision_vit,
    vit,
)
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.data import StackDataset, TensorDataset

import automl
from automl.analysis.counting import count_flops
from automl.data.batch import Batch, run_model, tensors_in
from automl.errors import InputError
from automl.export.weights_file import dump_weights, restore_weights
from automl.methods.tokens.measuring import Meter
from automl.models import merging
from automl.models.cloning import clone_model
from automl.models.edits import Merge, apply_edit, edits_of, parse_edits
from automl.models.multi_head import multi_head_call, spelt_out
from automl.models.randomised import randomised_copy
from automl.task.objective import TEMPERATURE


def merged(model, shares, **rule):
    names = [name for name, _ in model.named_modules() if name.split(".")[-1].isdigit()]
    rule = {"leading": 1, "by_first": True, "restores": False} | rule
    apply_edit(
        model := clone_model(model), Merge(shares=dict(zip(names, shares, strict=True)), **rule)
    )
    return model


def written_out():
    model = vit()
    for block in model.blocks:
        block.attn.fused_attn = False
    return model


def edit_of(model, data, **tokens):
    evaluator = evaluator_of(model, data, compress=["tokens"], tokens=tokens)
    slots = evaluator.workload.space.slots
    assert [slot.frozen for slot in slots] == [None] * 3
    [edit] = edits_of(build(evaluator, [70, 40, slots[-1].values[0]])[0])
    return edit


@pytest.mark.parametrize(
    ("model", "data", "leading", "restores"),
    [
        (vit, pictures, 1, False),
        (lambda: vit("deit_tiny_distilled_patch16_224"), pictures, 2, False),
        (lambda: vit(class_token=False, global_pool="avg"), pictures, 0, True),
        (
            lambda: of_transformers("ViTForImageClassification", "ViTConfig", **PICTURE),
            pictures,
            1,
            False,
        ),
        (
            lambda: of_transformers("CLIPVisionModelWithProjection", "CLIPVisionConfig", **PICTURE),
            pictures,
            1,
            True,
        ),
        (
            lambda: of_transformers(
                "Dinov2WithRegistersForImageClassification", "Dinov2WithRegistersConfig", **PICTURE
            ),
            pictures,
            5,
            True,
        ),
        (written_out, pictures, 1, False),
        (bert, texts, 1, False),
        (embedder, texts, 1, True),
        (torchvision_vit, pictures, 1, False),
        (OwnEncoder, texts, 1, False),
        (lambda: OwnEncoder(batch_first=False, tags=True), texts, 1, True),
        (lambda: OwnEncoder(batch_first=False, own_blocks=True), texts, 1, False),
    ],
)
def test_the_tokens_that_stay_and_those_that_are_read_are_found(model, data, leading, restores):
    edit = edit_of(model(), data())
    assert (edit.leading, edit.restores) == (leading, restores)


@pytest.mark.parametrize(
    ("model", "data", "reason"),
    [
        (
            lambda: vit("beit_base_patch16_224"),
            pictures,
            "a bias that depends on the tokens' places",
        ),
        (lambda: vit("eva02_tiny_patch14_224"), pictures, "fails with fewer tokens"),
        (
            lambda: of_transformers("LlamaForCausalLM", "LlamaConfig", vocab_size=50),
            texts,
            "causal",
        ),
    ],
)
def test_a_model_whose_blocks_know_the_tokens_places_is_left_alone(model, data, reason):
    space = space_of(model(), data(), compress=["tokens"])[0]
    assert [slot.values.tolist() for slot in space.slots] == [[100]] * 3
    with pytest.raises(InputError, match=f"cannot merge tokens, as .*{reason}"):
        space.method("tokens").from_ratio(space.slots[0], 0.5)


def test_both_towers_of_clip_merge_and_a_text_keeps_its_last_token():
    data = StackDataset(**text_batch(64), pixel_values=pictures().tensors[0])
    evaluator = evaluator_of(Towers().eval(), data, compress=["tokens"])
    built = build(evaluator, [70, 40, 0, 70, 40, 100])[0]
    assert [(each.is_causal, each.restores) for each in edits_of(built)] == [
        (False, False),
        (True, True),
    ]
    inputs = text_batch(12) | {"pixel_values": pictures(12).tensors[0]}
    with torch.no_grad():
        together, whole = built(**inputs), evaluator.original(**inputs)
        for row, length in enumerate(inputs["attention_mask"].sum(1)):
            own = {key: each[row : row + 1, :length] for key, each in text_batch(12).items()}
            alone = built(**own, pixel_values=inputs["pixel_values"][row : row + 1])
            torch.testing.assert_close(alone[0], together[row], atol=1e-4, rtol=1e-4)
        # Merging after the last attention changes all tokens but the one that is read.
        late = build(evaluator, [100] * 5 + [30])[0]
        torch.testing.assert_close(late(**inputs), whole, atol=1e-5, rtol=1e-4)
    assert not torch.allclose(together[:, :512], whole[:, :512], atol=1e-3)


def test_the_proof_catches_a_block_that_mixes_tokens_beside_its_attention():
    model = vit()
    model.blocks[2].norm1.register_forward_hook(lambda _, __, x: x + x.mean(1, keepdim=True))
    slot = space_of(model, pictures(), compress=["tokens"])[0].slots[0]
    assert "depend on the tokens' places" in slot.frozen


@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize("model", [bert, embedder])
@torch.no_grad()
def test_a_text_gives_the_same_alone_and_among_longer_ones(model, drops):
    is_pooled, original, batch = model is embedder, model(), text_batch(24, 19)
    model = merged(original, [85, 80, 35], by_first=not is_pooled, restores=is_pooled, drops=drops)
    [together] = tensors_in(model(**batch))
    for row, length in enumerate(batch["attention_mask"].sum(1)):
        [alone] = tensors_in(model(input_ids=batch["input_ids"][row : row + 1, :length]))
        torch.testing.assert_close(alone[0], together[row], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(together, tensors_in(original(**batch))[0], atol=1e-2)


@pytest.mark.parametrize("tags", [False, True])
@torch.no_grad()
def test_left_padding_and_an_empty_text_lose_nothing_where_tokens_are_equal(tags):
    original = bert("BertForTokenClassification" if tags else "BertForSequenceClassification")
    original.bert.embeddings.position_embeddings.weight.zero_()
    mask = (torch.arange(20) >= torch.tensor([[0], [7], [18], [19], [20]])).long()
    batch = {"input_ids": 7 * mask, "attention_mask": mask}
    model = merged(original, [70, 40, 20 * tags], restores=tags)
    actual, expected = (each(**batch).logits for each in (model, original))
    assert actual.isfinite().all()
    real = mask.bool() if tags else mask.any(1)
    torch.testing.assert_close(actual[real], expected[real], atol=1e-4, rtol=1e-4)


def test_a_merged_token_has_the_mean_direction_and_the_mean_length():
    stream = torch.tensor([[[1.0, 1.0], [3.0, 4.0], [-1.0, 0.0], [0.0, 10.0]]])
    attention, rule = torch.tensor([[4.0, 3.0, 2.0, 1.0]]), merging.Rule(1, True, False, False)
    left, tokens = merging.merged(stream, merging.Tokens(4), lambda: attention, rule, 50)
    joined = 7.5 * torch.tensor([3.0, 14.0]) / 205**0.5
    torch.testing.assert_close(left[0], torch.stack([stream[0, 0], joined, stream[0, 2]]))
    assert tokens.sizes.tolist() == [[1, 2, 1]]


def test_the_proof_catches_attention_that_works_out_places_itself():
    def by_place(_, __, keys):
        return keys * torch.arange(keys.shape[2])[:, None].cos()

    model = vit(class_token=False, global_pool="avg")
    for block in model.blocks:
        block.attn.k_norm.register_forward_hook(by_place)
    slot = space_of(model, pictures(), compress=["tokens"])[0].slots[0]
    assert "depend on the tokens' places" in slot.frozen


@torch.no_grad()
def test_equal_tokens_find_each_other_and_come_back_to_their_places():
    model = vit(class_token=False, global_pool="avg", pos_embed="none")
    kinds = torch.randn(2, 3, 4, 4)[torch.randperm(36) % 2]
    image = kinds.view(6, 6, 3, 4, 4).permute(2, 0, 3, 1, 4).reshape(1, 3, 24, 24)
    shorter = merged(model, [50, 100, 5], leading=0, by_first=False, restores=True)
    actual, expected = (each.forward_features(image) for each in (shorter, model))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_one_input", [False, True])
@pytest.mark.parametrize(
    "pairs", [None, torch.ones(6, 6).triu(1) > 0, torch.rand(8, 6, 6).triu(1) > 0.5]
)
def test_torchs_attention_is_the_same_when_spelt_out(pairs, is_one_input):
    class SpeltOut(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if call := multi_head_call(func, args, kwargs):
                return spelt_out(call, functional.scaled_dot_product_attention), None
            return func(*args, **(kwargs or {}))

    attention = randomised_copy(nn.MultiheadAttention(8, 2, dropout=0.5)).eval()
    inputs = [torch.randn(6, 4, 8)] * 3 if is_one_input else torch.randn(3, 6, 4, 8)
    masks = {"key_padding_mask": text_batch(4, 6)["attention_mask"] == 0, "attn_mask": pairs}
    with SpeltOut():
        actual, weights = attention(*inputs, **masks)
    assert weights is None
    torch.testing.assert_close(actual, attention(*inputs, **masks)[0])


def test_the_bit_operations_of_torchs_attention_fall_with_its_tokens():
    bits = {"min": 4, "max": 4}
    space = space_of(torchvision_vit(), pictures(), compress=["tokens", "bits"], bits=bits)[0]
    whole, few = (
        space.cost([n, n, 100, *(s.values[0] for s in space.slots[3:])]) for n in (100, 10)
    )
    saved = [each["flops"] * 32 - each["bitops"] / 32 for each in (whole, few)]
    # Of 37 tokens 5 are left, for three MLPs and for the projections of two attentions.
    assert saved[0] - saved[1] == pytest.approx((32 - 4) * (37 - 5) * (3 * 4096 + 2 * 4096))


def by_frame():
    """Each picture is two frames, which are encoded one by one."""
    model = vit(img_size=(12, 24), global_pool="avg")
    model.register_forward_pre_hook(lambda _, args: torch.cat(args[0].chunk(2, 2)))
    model.register_forward_hook(lambda _, __, outputs: sum(outputs.chunk(2)))
    return model


@pytest.mark.parametrize("model", [vit, by_frame, torchvision_vit])
def test_costs_are_exact_beside_the_other_methods(model):
    methods = ["channels", "depth", "tokens", "rank", "bits"]
    evaluator = evaluator_of(model(), pictures(), compress=methods, tokens={"merge": True})
    space, random = evaluator.workload.space, np.random.default_rng(0)
    for repair in ("none", "cached", "sequential"):
        values = [random.choice(slot.values) for slot in space.slots]
        built = build(evaluator, values, repair)[0]
        assert space.cost(values)["flops"] == count_flops(built, evaluator.workload.example)


def test_costs_are_exact_where_a_model_finds_its_own_padding():
    model = OwnEncoder()
    model.register_forward_pre_hook(lambda _, args: (args[0], args[0] > 0))
    data = TensorDataset(text_batch(32)["input_ids"])
    evaluator = evaluator_of(model, data, compress=["tokens"], tokens={"merge": True})
    flops = count_flops(build(evaluator, [75, 40, 0], "none")[0], evaluator.workload.example)
    assert evaluator.workload.space.cost([75, 40, 0])["flops"] == flops


@torch.no_grad()
def test_calibration_measures_what_a_whole_pass_over_the_padded_texts_would():
    _, task, _ = space_of(bert(), texts(), compress=["tokens"])
    samples, model = Batch(text_batch(48)), merged(task.model, [100, 40, 100])
    blocks = [*edits_of(model)[0].shares]
    late = edits_of(model)[0].model_copy(update={"shares": {blocks[1]: 40, blocks[2]: 100}})
    measured = Meter(task.model, task.objective, samples, blocks, blocks).divergence(late)
    outputs = (run_model(each, samples.inputs) for each in (model, task.model))
    assert measured == pytest.approx(
        float(task.objective.divergence(*outputs, TEMPERATURE)), rel=1e-3
    )


def test_a_format_with_a_fixed_architecture_refuses_it():
    with pytest.raises(InputError, match="merged tokens"):
        automl.inspect(bert(), texts(), compress=["tokens"], export={"formats": ["hf"]})


def test_calibration_merges_where_tokens_repeat_unless_the_job_says_to_drop():
    tiled = TensorDataset(pictures().tensors[0][..., :4, :8].repeat(1, 1, 6, 3))
    assert not edit_of(vit(pos_embed="none"), tiled).drops
    assert edit_of(vit(pos_embed="none"), tiled, merge=False).drops


@pytest.mark.parametrize(
    ("model", "inputs"),
    [(vit, pictures(4).tensors[0]), (bert, text_batch(4)), (OwnEncoder, text_batch(4))],
)
def test_it_trains_in_bfloat16(model, inputs):
    model = merged(model(), [70, 40, 0]).train()
    with torch.autocast("cpu", torch.bfloat16):
        [outputs] = tensors_in(run_model(model, inputs))
    outputs.float().square().sum().backward()
    assert all(each.grad.isfinite().all() for each in model.parameters())
    assert next(model.parameters()).grad.any()


@torch.no_grad()
def test_it_is_stored_and_can_be_undone():
    original, images = vit(), pictures(4).tensors[0]
    model = merged(original, [70, 40, 0])
    restore_weights(loaded := clone_model(original), dump_weights(model))
    assert torch.equal(loaded(images), model(images))
    assert not torch.allclose(loaded(images), original(images))
    assert not space_of(model, pictures(), compress=["tokens"])[0].slots
    restore_weights(loaded, dump_weights(original))
    assert torch.equal(loaded(images), original(images))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"shares": {"a": 40, "b": 70}}, "do not fall"), ({"restores": True}, "leave none")],
)
def test_a_damaged_edit_is_refused(changes, cause):
    edit = Merge(shares={"a": 40, "b": 0}, leading=1, by_first=True, restores=False)
    with pytest.raises(InputError, match=cause):
        parse_edits([edit.model_dump() | changes])


@pytest.mark.slow
def test_a_search_picks_it_and_its_ratios_give_the_same_model(tmp_path):
    settings = {"export": {"formats": []}, "workers": {"count": 0}, "effort": "quick"}
    data, budget = pictures(200), {"flops": 0.5}
    assert "tokens, as" in automl.inspect(vit(), data, budget=budget, **settings)["auto"][0]
    settings |= {"compress": ["depth", "tokens"], "budget": budget, "finetune": {"steps": 0}}
    automl.search(vit(), data, out=tmp_path / "found", **settings)
    automl.apply(
        vit(), tmp_path / "found/ratios.txt", data=data, out=tmp_path / "again", **settings
    )
    found, again = (automl.load(tmp_path / each, vit()) for each in ("found", "again"))
    assert isinstance(edits_of(found)[-1], Merge)
    assert edits_of(found) == edits_of(again)
