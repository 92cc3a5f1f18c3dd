"""What time buys: whole searches of one job at several efforts or time limits.

Each delivered model is judged on the test split, beside the original.
"""

import json
import os
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path

import onnxruntime
import torch
from harness import cifar_job, parser, print_table, run_automl, workspace
from torch import Tensor

from automl.api.arguments import gather_inputs

HEADINGS = ["settings", "time", "memory", "episodes", "delivered", "top-1", "agreement", "KL"]


def write_job(model: str, data: Path, folder: Path) -> Path:
    if model in ("resnet20", "resnet56"):
        path = cifar_job(data, model, folder)
        job = json.loads(path.read_text())
        job |= {"compress": ["channels", "rank"], "budget": {"flops": 0.3}}
    else:
        path = folder / "job.yaml"
        job = {
            "model": {"source": f"timm:{model}", "args": {"pretrained": True}},
            "data": {"source": str(data.absolute())},
            "compress": "auto",
            "budget": {"flops": 0.5},
        }
    path.write_text(json.dumps(job))
    return path


class Judge:
    """The test split, with the original's answers."""

    def __init__(self, job: Path) -> None:
        task = gather_inputs(job, None, {}, ()).load()
        test = task.data.test.batch(range(len(task.data.test)))
        self._batches, self._labels = test.inputs.split(50), test.target
        with torch.no_grad():
            self.original = torch.cat([task.model(each) for each in self._batches])

    def outputs(self, run: Path) -> Tensor:
        session = onnxruntime.InferenceSession(run / "model" / "model.onnx")
        name = session.get_inputs()[0].name
        rows = (session.run(None, {name: each.contiguous().numpy()})[0] for each in self._batches)
        return torch.cat([torch.from_numpy(each) for each in rows])

    def cells(self, logits: Tensor) -> list[str]:
        theirs, mine = self.original.log_softmax(1), logits.log_softmax(1)
        return [
            f"{(mine.argmax(1) == self._labels).float().mean():.2%}",
            f"{(mine.argmax(1) == theirs.argmax(1)).float().mean():.2%}",
            f"{(theirs.exp() * (theirs - mine)).sum(1).mean():.4f}",
        ]


def searched(job: Path, settings: Sequence[str], run: Path, judge: Judge) -> list[object]:
    """A setting `checkout=PATH` runs the code of another checkout, such as a release."""
    checkout = [each.partition("=")[2] for each in settings if each.startswith("checkout=")]
    own = [each for each in settings if not each.startswith("checkout=")]
    environment = (
        os.environ | {"PYTHONPATH": str(Path(checkout[0]).resolve())} if checkout else None
    )
    job, run = job.absolute(), run.absolute()
    with chdir(run.parent):  # Ray's workers import from the current folder first.
        measured = run_automl("search", job, *own, "--out", run, environment=environment)
    result = measured.result
    print({stage: round(began) for stage, began in measured.stages.items()}, flush=True)
    row = [
        " ".join(settings),
        f"{measured.seconds:.0f} s",
        f"{measured.peak_bytes / 1e9:.1f} GB",
        result["search"]["episodes"],
        result["best_from"],
        *judge.cells(judge.outputs(run)),
    ]
    print(row, flush=True)
    return row


def main() -> None:
    options = parser(__doc__)
    options.add_argument("data", type=Path, help="holds train/ and test/, and any ResNet's weights")
    options.add_argument("--model", default="resnet18.a1_in1k", help="of timm, or resnet20")
    options.add_argument(
        "--runs",
        nargs="+",
        default=["effort=quick", "effort=standard"],
        help="each is a run's overrides, in one argument",
    )
    given = options.parse_args()
    with workspace(given.keep) as folder:
        job = write_job(given.model, given.data, folder)
        judge = Judge(job)
        rows = [["the original", *[""] * 4, *judge.cells(judge.original)]]
        for number, settings in enumerate(given.runs):
            rows.append(searched(job, settings.split(), folder / f"run-{number}", judge))
        print_table(HEADINGS, rows)


if __name__ == "__main__":
    main()
