"""The work of training."""

from dataclasses import dataclass

from automl.evaluation.evaluator import Evaluator
from automl.evaluation.products import Scores, Tuned
from automl.evaluation.work import Work
from automl.exporting.tensors import from_bytes, to_bytes
from automl.exporting.weights_file import dump_weights


@dataclass(frozen=True)
class Tune(Work[Tuned]):
    """One leg, from step `start` to `stop`, of a training of `steps` steps."""

    product = Tuned
    weights: bytes
    optimizer: bytes | None
    start: int
    stop: int
    steps: int

    def run(self, evaluator: Evaluator) -> Tuned:
        model = evaluator.restore(self.weights)
        trainer = evaluator.trainer(model, self.steps)
        if self.optimizer is not None:
            trainer.load_state(from_bytes(self.optimizer))
        if not trainer.train(evaluator.lessons.steps(self.start, self.stop), self.start).isfinite():
            return Tuned(scores=Scores())
        files = {
            "weights": dump_weights(model, resumable=True),
            "optimizer": to_bytes(trainer.state()),
        }
        return Tuned(scores=evaluator.reward_scores(evaluator.folded(model)), files=files)
