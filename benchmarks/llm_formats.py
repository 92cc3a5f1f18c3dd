"""SmolLM2 as a transformers folder and as GGUF files, each judged by its own runtime alone.

GGUF files are compared with llama.cpp's presets at the presets' sizes. Our prior's policy is always
built, from one calibration. With --search, the whole search runs beside it.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from harness import parser, print_table, run_automl, workspace
from in_process import Lab
from transformers import AutoTokenizer

from automl.export.gguf.vocabulary import llama_ids
from automl.export.pretrained import write_files
from automl.methods.budgeted import BudgetedSpace
from automl.runs.artifacts import Artifact
from automl.workers.candidates import Build
from automl.workers.exports import Export

MODELS = {"hf": "HuggingFaceTB/SmolLM2-135M-Instruct", "gguf": "HuggingFaceTB/SmolLM2-135M"}
PRESETS = ("Q4_K_M", "Q3_K_M")
CONTEXT = 512
JUDGE = """
import json, sys
sys.modules["automl"] = None
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

location, text, chunks, length = sys.argv[1], open(sys.argv[2]).read(), *map(int, sys.argv[3:])
tokenizer = AutoTokenizer.from_pretrained(location)
model = AutoModelForCausalLM.from_pretrained(location, dtype=torch.float32)
answers = []
for question in ("What is the capital of France?", "Who wrote Romeo and Juliet?"):
    messages = [{"role": "user", "content": question}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**chat, max_new_tokens=20, do_sample=False)[0, len(chat.input_ids[0]):]
    answers.append(" ".join(tokenizer.decode(reply, skip_special_tokens=True).split()))
rows = torch.tensor(tokenizer(text).input_ids[: chunks * length]).view(-1, 1, length)
with torch.no_grad():
    loss = torch.stack([model(row, labels=row).loss for row in rows]).mean()
print(json.dumps([f"{loss.exp():.2f}", *answers]))
"""


class Priors(Lab):
    """A job whose prior is built and written for any budget, from one calibration."""

    @property
    def tokens(self) -> int:
        return self.context.workload.calibration.inputs["input_ids"].numel()

    def write(self, folder: Path, weights: Artifact | None = None) -> Path:
        """Without weights, the original model."""
        exported = self.context.pool.submit(Export(weights)).result()
        assert not exported.failures, exported.failures
        write_files({name: file.read() for name, file in exported.files.items()}, folder)
        return folder

    def build(self, folder: Path, **limits: float) -> Path:
        context, space = self.context, BudgetedSpace(self.context.space, limits)
        policy = context.space.policy(space.values(self.planner.prior(space)))
        return self.write(folder, context.pool.submit(Build(policy)).result().files["weights"])


def write_job(folder: Path, export_format: str, given: Any) -> Path:
    job = {
        "model": {"source": f"hf:{given.model or MODELS[export_format]}"},
        "data": {"source": str(given.data.absolute())},
        "compress": ["bits"],
        "export": {"formats": [export_format]},
    }
    (folder / f"{export_format}.yaml").write_text(json.dumps(job))
    return folder / f"{export_format}.yaml"


def searched(job: Path, budget: str, run: Path, given: Any) -> Path:
    run_automl("search", job, budget, *given.set, "--out", run)
    return run / "model"


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout


def test_text(folder: Path, given: Any) -> Path:
    """The start of the test split, as the programs tokenise all that they are given."""
    text = (given.data / "test.txt").read_text("utf-8")[: 8 * CONTEXT * max(given.chunks, 2)]
    (folder / "test.txt").write_text(text, "utf-8")
    return folder / "test.txt"


def hf(folder: Path, given: Any) -> None:
    job, text = write_job(folder, "hf", given), test_text(folder, given)
    priors = Priors(job, given.set)
    made = {"prior": priors.build(folder / "hf-prior", bits=4.5) / "hf"}
    print(f"{priors.tokens} calibration tokens.")
    del priors
    if given.search:
        made["search"] = searched(job, "budget.bits=4.5", folder / "hf-search", given) / "hf"
    rows = []
    for name, location in {"original": given.model or MODELS["hf"], **made}.items():
        size = sum(each.stat().st_size for each in location.iterdir()) if name in made else 0
        judged = output_of(sys.executable, "-c", JUDGE, location, text, given.chunks, CONTEXT)
        rows.append([name, f"{size:,}" if size else "", *json.loads(judged.splitlines()[-1])])
    print_table(["model", "bytes", "perplexity", "France's capital", "Romeo and Juliet"], rows)


def presets(original: Path, tokens: int, given: Any) -> Iterator[tuple[str, Path]]:
    """Each with an importance matrix from at least as many tokens as ours had."""
    matrix, threads = original.with_name("imatrix.gguf"), given.threads
    sample = ["-f", given.data / "train.txt", "-c", CONTEXT, "--chunks", -(-tokens // CONTEXT)]
    output_of("llama-imatrix", "-m", original, *sample, "--no-ppl", "-o", matrix, "-t", threads)
    for name in given.presets:
        path = original.with_name(f"{name}.gguf")
        output_of("llama-quantize", "--imatrix", matrix, original, path, name, threads)
        yield name, path


def divergence(path: Path, base: Path, given: Any) -> tuple[float, float]:
    """The mean KL from the original, and its standard error."""
    options = ["--kl-divergence-base", base, "--kl-divergence", "-c", CONTEXT, "-t", given.threads]
    # The last chunk's row has the running mean. On a busy machine the program may end before its
    # log is written.
    row = rf"^ *{given.chunks}(?: +\S+ ± +\S+){{2}} +(\S+) ± +(\S+) "
    for _ in range(3):
        if found := re.search(row, output_of("llama-perplexity", "-m", path, *options), re.M):
            return float(found[1]), float(found[2])
    sys.exit(f"llama-perplexity gave no divergence for {path}.")


def speeds(path: Path, given: Any) -> list[str]:
    """Tokens a second, for a prompt and for generating."""
    options = ["-p", 64, "-n", 32, "-r", 3, "-t", given.threads, "-o", "json"]
    runs = json.loads(output_of("llama-bench", "-m", path, *options))
    return [f"{each['avg_ts']:.0f} ± {each['stddev_ts']:.0f}" for each in runs]


def gguf(folder: Path, given: Any) -> None:
    job, text = write_job(folder, "gguf", given), test_text(folder, given)
    priors = Priors(job, given.set)
    original, base = priors.write(folder / "original") / "model.gguf", folder / "base.kld"
    whole = (given.data / "test.txt").read_text("utf-8")
    expected = AutoTokenizer.from_pretrained(given.model or MODELS["gguf"])(whole, verbose=False)
    is_same = llama_ids(original, whole) == expected.input_ids
    print(f"{priors.tokens} calibration tokens. The test split's ids are the same: {is_same}.")
    options = ["-f", text, "-c", CONTEXT, "--chunks", given.chunks, "-t", given.threads]
    output_of("llama-perplexity", "-m", original, *options, "--kl-divergence-base", base)
    references = dict(presets(original, priors.tokens, given))
    sizes = {name: path.stat().st_size for name, path in references.items()}
    if len(sizes) > 1:
        sizes["between"] = sum(sizes.values()) // len(sizes)
    print_table(
        ["size of", "file", "bytes", "of the size", "KL", "prompt t/s", "generation t/s"], []
    )
    for name, size in sizes.items():
        files = {"preset": references[name]} if name in references else {}
        files["prior"] = priors.build(folder / f"prior-{name}", bytes=size) / "model.gguf"
        if given.search:
            budget, run = f"budget.bytes={size}B", folder / f"search-{name}"
            files["search"] = searched(job, budget, run, given) / "model.gguf"
        for label, path in files.items():
            own, (mean, error) = path.stat().st_size, divergence(path, base, given)
            cells = [name, label, f"{own:,}", f"{own / size:.2%}", f"{mean:.4f} ± {error:.4f}"]
            print(f"| {' | '.join([*cells, *speeds(path, given)])} |", flush=True)


def main() -> None:
    parts = {"hf": hf, "gguf": gguf}
    options = parser(__doc__)
    options.add_argument("data", type=Path, help="holds WikiText-2's train.txt and test.txt")
    options.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options.add_argument("--model", help="another Llama, by hub name or folder")
    options.add_argument("--set", nargs="+", default=[], help="overrides for the job")
    options.add_argument("--search", action="store_true", help="run the whole search too")
    options.add_argument("--presets", nargs="+", default=PRESETS)
    options.add_argument("--chunks", type=int, default=32, help=f"of {CONTEXT} test tokens")
    options.add_argument("--threads", type=int, default=2, help="for llama.cpp")
    given = options.parse_args()
    torch.set_num_threads(1)
    with workspace(given.keep) as folder:
        for name in given.parts:
            parts[name](folder, given)


if __name__ == "__main__":
    main()
