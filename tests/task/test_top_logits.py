"""A language model's outputs: read in chunks, kept as their top, and compared without padding."""

import pytest
import torch
from building import evaluator_of
from tiny_hf import save_language_model, write_reviews
from torch.nn import functional

from automl.config.inputs import IN_MEMORY
from automl.config.task import TaskSettings
from automl.config.training import FinetuneSettings
from automl.data.batch import Batch
from automl.task.choosing import choose_objective
from automl.task.kind import Trial
from automl.task.outputs import has_nan
from automl.training.batches import DistillationBatches
from automl.training.recipe import Recipe

LARGE, SMALL = 5000, 20


def text(classes, padded=True):
    """The original's logits, a candidate's, and their batch. LARGE makes two unequal chunks."""
    torch.manual_seed(0)
    original = 4 * torch.randn(4, 40, classes)
    ids = original.argmax(2).roll(1, 1).where(torch.rand(4, 40) < 0.5, 1)
    mask = torch.arange(40) < torch.tensor([[40], [9], [25], [3]] if padded else [[40]] * 4)
    batch = Batch({"input_ids": ids, "attention_mask": mask.long()}, ids.where(mask, -100))
    return original, original + 0.5 * torch.randn_like(original), batch


def objective_of(outputs, batch, score="auto", **code):
    settings = TaskSettings(**{"score": score} | dict.fromkeys(code, IN_MEMORY))
    return choose_objective(Trial(torch.nn.Identity(), outputs, batch, settings), code)


def exact_kl(mine, theirs, temperature=1.0):
    mine, theirs = ((each.double() / temperature).log_softmax(-1) for each in (mine, theirs))
    return float((theirs.exp() * (theirs - mine)).sum(-1).mean()) * temperature**2


@pytest.mark.parametrize(("classes", "least"), [(SMALL, 0.9999), (LARGE, 0.95)])
def test_the_divergence_is_that_of_the_real_tokens(classes, least):
    original, mine, batch = text(classes)
    objective, real = objective_of(original, batch), batch.token_mask
    reference = objective.reference(original, batch)
    mine[~real] = torch.nan
    share = float(objective.divergence(mine, reference)) / exact_kl(mine[real], original[real])
    assert least < share < 1.0001
    assert objective.divergence(original, reference) == 0
    assert torch.equal(objective.stand_in_target(reference), original.argmax(2))


def test_a_large_reference_is_small_and_sees_a_change_in_the_classes_that_it_dropped():
    original, _, batch = text(LARGE)
    objective = objective_of(original, batch)
    kept = Batch(objective.reference({"logits": original}, batch))
    assert kept.nbytes < original.nbytes / 9
    mine = original.scatter(2, original.argmin(2, keepdim=True), 20.0)
    assert objective.divergence({"logits": mine}, kept.to(torch.device("cpu")).inputs) > 1


def test_other_outputs_are_their_own_reference():
    original, _, batch = text(SMALL, padded=False)
    assert objective_of(original, batch).reference(original, batch) is original
    logits, labelled = torch.randn(4, LARGE), Batch(text(SMALL)[2].inputs, torch.arange(4))
    assert objective_of(logits, labelled).reference(logits, labelled) is logits


def test_a_users_divergence_gets_the_outputs_in_full():
    original, mine, batch = text(LARGE)
    objective = objective_of(original, batch, divergence=lambda a, b: (a - b).abs().mean())
    found = objective.divergence(mine, objective.reference(original, batch))
    assert found == (mine - original).abs().mean()


def test_side_outputs_count_beside_the_top_logits():
    original, _, batch = text(LARGE)
    objective, side = objective_of(original, batch), torch.ones(4, 3)
    reference = objective.reference((original, side), batch)
    assert objective.divergence((original, 3 * side), reference) == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_chunks_give_the_scores_of_the_whole(dtype):
    original, mine, batch = text(LARGE)
    mine = mine.to(dtype)
    logits, labels = mine[:, :-1].flatten(0, 1).float(), batch.target[:, 1:].flatten()
    expected = {
        "perplexity": functional.cross_entropy(logits, labels).exp(),
        "top1": (logits.argmax(1) == labels).sum() / (labels >= 0).sum(),
    }
    for name, score in expected.items():
        objective = objective_of(original, batch, name)
        metric = objective.new_metric()
        metric.add(mine, batch.target, len(batch))
        assert metric.result() == pytest.approx(float(score), rel=1e-4)
    assert 0.5 < objective.smooth_score(mine, batch.target) / expected["top1"] < 1.5
    found = objective.divergence(mine, original, 2.0)
    assert float(found) == pytest.approx(exact_kl(mine, original, 2.0), rel=1e-4)
    assert torch.equal(objective.stand_in_target(mine), mine.argmax(2))
    assert not has_nan(mine)
    mine[2, 30, 7] = torch.nan
    assert has_nan(mine)


@pytest.mark.parametrize("classes", [SMALL, LARGE])
def test_padding_gets_no_noise(classes):
    original, _, batch = text(classes)
    objective_of(original, batch).noisy_loss(original.requires_grad_(), batch).backward()
    assert torch.equal(original.grad.abs().sum(2) > 0, batch.token_mask)


@pytest.mark.parametrize("classes", [SMALL, LARGE])
def test_distillation_teaches_the_real_tokens_in_micro_batches(classes):
    original, mine, batch = text(classes)
    objective, real = objective_of(original, batch), batch.token_mask
    halves = iter(original.split(2))
    batches = DistillationBatches(
        lambda shard: lambda: [batch],
        Recipe(FinetuneSettings(temperature=2, micro_batches=2)),
        batch,
        lambda **inputs: next(halves),
        lambda each: each,
        torch.device("cpu"),
        objective,
    )
    [taught] = batches.steps(0, 1)
    for logits, part in zip(mine.requires_grad_().split(2), taught.parts(2), strict=True):
        objective.divergence(logits, part.reference, 2.0).backward()
    assert torch.equal(mine.grad.abs().sum(2) > 0, real)
    stepped = (mine - 10 * mine.grad).detach()
    assert exact_kl(stepped[real], original[real]) < exact_kl(mine.detach()[real], original[real])


def test_a_candidates_scores_do_not_depend_on_how_far_texts_are_padded(tmp_path):
    folder, scores = save_language_model(tmp_path / "model"), []
    source = str(write_reviews(tmp_path / "reviews.tsv", 40))
    for length in (12, 32):
        evaluator = evaluator_of(str(folder), {"source": source, "length": length, "own_text": 0})
        candidate = evaluator.restore(None)
        candidate.transformer.h[0].mlp.c_proj.weight.data[:, :16] = 0
        changed, original = evaluator.reward_scores(candidate), evaluator.original_scores()
        assert original.divergence == pytest.approx(0, abs=1e-6)
        assert original.score == pytest.approx(evaluator.reward_scores(evaluator.original).score)
        scores.append((changed.divergence, changed.score, original.score))
    assert scores[0][0] > 1e-3
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)


def test_distilling_at_a_high_temperature_is_exact():
    original, mine, batch = text(LARGE)
    objective, real = objective_of(original, batch), batch.token_mask
    divergence = objective.divergence(mine, objective.reference(original, batch, 4.0), 4.0)
    assert float(divergence) == pytest.approx(exact_kl(mine[real], original[real], 4.0), rel=1e-3)
