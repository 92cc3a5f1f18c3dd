"""The work of calibrating, and of building and scoring candidates."""

from dataclasses import dataclass

import torch

from automl.analysis.statistics import collect_statistics
from automl.evaluation.evaluator import Evaluator
from automl.evaluation.products import Built, Product, Scores
from automl.evaluation.work import Work
from automl.exporting.tensors import to_bytes
from automl.exporting.weights_file import dump_weights
from automl.job.schema import Repair
from automl.records.policy import Policy
from automl.space.builder import study_model
from automl.task.batch import run_model
from automl.task.devices import torch_threads


@dataclass(frozen=True)
class Calibrate(Work[Product]):
    """Files: study."""

    product = Product

    def run(self, evaluator: Evaluator) -> Product:
        bench, model = evaluator.bench, evaluator.original
        batches = evaluator.calibration.chunks(bench.job.samples.batch_size)
        with torch_threads(bench.job.workers.threads), torch.no_grad():
            statistics = collect_statistics(model, bench.space.layers, bench.objective, batches)
            study = study_model(bench.space, model, statistics, evaluator.repair_samples)
        return Product(files={"study": to_bytes(study)})


@dataclass(frozen=True)
class Screen(Work[Scores]):
    """Builds a candidate, fine-tunes it if there are steps, scores it and throws it away."""

    product = Scores
    values: tuple[int, ...]
    repair: Repair
    samples: int
    steps: int = 0

    def run(self, evaluator: Evaluator) -> Scores:
        policy = evaluator.bench.space.policy(self.values)
        model, _ = evaluator.builder.build(policy, self.repair)
        if self.steps:
            evaluator.align(model)
            evaluator.trainer(model, self.steps).train(evaluator.lessons.steps(0, self.steps), 0)
        return evaluator.reward_scores(evaluator.folded(model), self.samples)


@dataclass(frozen=True)
class Build(Work[Built]):
    """Builds a candidate as it would be delivered, before any fine-tuning."""

    product = Built
    policy: Policy

    def run(self, evaluator: Evaluator) -> Built:
        job = evaluator.bench.job
        # The order of floating-point sums depends on the threads, and `apply` must match a search.
        with torch_threads(job.workers.threads):
            model, policy = evaluator.builder.build(self.policy, job.repair.final)
            evaluator.align(model)
        weights = dump_weights(model, resumable=job.delivery_steps > 0)
        scores = evaluator.reward_scores(evaluator.folded(model))
        return Built(policy=policy, scores=scores, files={"weights": weights})


@dataclass(frozen=True)
class Score(Work[Scores]):
    """Scores the original on all the reward samples."""

    product = Scores

    def run(self, evaluator: Evaluator) -> Scores:
        return evaluator.original_scores()


@dataclass(frozen=True)
class ScoreOnTest(Work[Scores]):
    """Scores weights, or the original, on the test split."""

    product = Scores
    weights: bytes | None = None

    def run(self, evaluator: Evaluator) -> Scores:
        model = evaluator.folded(evaluator.restore(self.weights))
        return Scores(score=evaluator.test_score(lambda inputs: run_model(model, inputs)))
