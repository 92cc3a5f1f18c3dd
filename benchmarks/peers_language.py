"""`automl compress` of a language model with no data, beside the best quantisers of each format.

`gguf` is against a llama.cpp preset with an importance matrix, judged by llama-perplexity. `hf` is
against AutoRound and llm-compressor's GPTQ, judged by a process that never imports automl. Peers
calibrate on the text that the model writes for automl, which is none of the judged texts. With
`--keep`, a later call reuses the peers' files, the KL bases, and the run of the same settings.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from harness import print_table, run_automl
from huggingface_hub.constants import HF_HOME
from peers import outside
from peers_language_quantise import BITS, PEERS
from safetensors import safe_open
from transformers import AutoTokenizer

from automl.api.arguments import gather_inputs
from automl.commands.prepare import Prepared, prepare
from automl.environment import environment_variables
from automl.export.format import ExportSource
from automl.searching.progress import ProgressTracker

CONTEXT = 512
TEXTS = ("WikiText-2", "chats", "Python")
MODULES = ("argparse", "difflib", "heapq", "ipaddress", "pathlib", "shutil", "tarfile", "zipfile")
MATRIX_TEXTS = 64
FLOAT_HEAD = ("bits.pins.lm_head=32", "bits.matrices=false")
"""The peers quantise only the blocks."""


def judged_texts(folder: Path, given: argparse.Namespace) -> list[Path]:
    """A little more of each text than the chunks take, as llama.cpp wants two at least."""
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    chats = (json.loads(line)["messages"] for line in given.chats.read_text("utf-8").splitlines())
    library, room = Path(sysconfig.get_path("stdlib")), 8 * CONTEXT * max(given.chunks, 2)
    sources = (each.read_text("utf-8") for m in MODULES for each in library.glob(f"{m}.py"))
    texts = (
        given.wikitext.read_text("utf-8"),
        "".join(tokenizer.apply_chat_template(each, tokenize=False) for each in chats),
        # From the middle of each module, as they begin with licences and prose.
        "".join(each[each.find("\n", len(each) // 2) :][: 5 * CONTEXT] for each in sources),
    )
    paths = [folder / f"{name}.txt" for name in TEXTS]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text[:room], "utf-8")
    return paths


def cache_in(folder: Path) -> dict[str, str]:
    """The variables that give automl this cache, and leave the hub's where it is."""
    return {"XDG_CACHE_HOME": str(folder), "HF_HOME": HF_HOME}


def prepared(folder: Path, given: argparse.Namespace, *overrides: str) -> Prepared:
    with environment_variables(cache_in(folder / "cache")):
        return prepare(gather_inputs(f"hf:{given.model}", None, {}, overrides), ProgressTracker())


def train_tokens(job: Prepared) -> np.ndarray:
    train = job.task.data.train
    return train.batch(range(len(train))).inputs["input_ids"].numpy()


def our_run(
    folder: Path, to: str, size: object, cache: Path, given: argparse.Namespace, *overrides: str
) -> tuple[Path, str]:
    """The run of the whole command, and what that took."""
    run = folder / f"automl-{to}-{size}-{given.effort}"
    record = run.with_name(f"{run.name}.txt")
    if given.again or not record.exists():
        shutil.rmtree(run, ignore_errors=True)
        command = ["compress", f"hf:{given.model}", "--to", to, "--size", size, "--out", run]
        command += ["--effort", given.effort, *overrides, *given.set]
        measured = run_automl(*command, environment=os.environ | cache_in(cache))
        record.write_text(f"{measured.seconds:.0f} s, {measured.peak_bytes / 1e9:.1f} GB")
    return run, record.read_text()


def made(path: Path, make: Callable[[Path], object]) -> Path:
    """A file that is kept. One that was interrupted is made again."""
    if not path.exists():
        make(unfinished := path.with_name(f"unfinished-{path.name}"))
        unfinished.rename(path)
    return path


def llama(program: str, *arguments: object) -> str:
    command = [f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout


def write_original(path: Path, given: argparse.Namespace) -> None:
    """The f16 file, and beside it the text for the importance matrix."""
    job = prepared(path.parent, given, "export.formats=gguf", "compress=channels")
    texts = job.task.data.tokenizer.batch_decode(train_tokens(job)[:MATRIX_TEXTS])
    path.with_name("matrix.txt").write_text("\n".join(texts), "utf-8")
    source = ExportSource(job.task.model, job.space.layers, job.task.example, job.job.export)
    with tempfile.TemporaryDirectory(dir=path.parent) as own:
        job.space.formats[0].write(source, Path(own))
        llama("quantize", Path(own, "model.gguf"), path, "F16", given.threads)


def write_base(path: Path, original: Path, text: Path, given: argparse.Namespace) -> None:
    """The original's tokens and logits, from which llama-perplexity then judges any file.

    It would spell out a chat's markers as ordinary text. So a copy of the model has them as
    user-defined tokens, under names that llama.cpp does not turn back into control tokens.
    """
    with tempfile.TemporaryDirectory(dir=path.parent) as own:
        model, content = shutil.copy(original, own), text.read_text("utf-8")
        reader = gguf.GGUFReader(model, "r+")
        names, kinds = (reader.fields[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
        for name_at, kind_at in zip(names.data, kinds.data, strict=True):
            name, kind = names.parts[name_at], kinds.parts[kind_at]
            if kind[0] == gguf.TokenType.CONTROL and (marker := bytes(name)).decode() in content:
                name[:], kind[0] = list(marker.swapcase()), gguf.TokenType.USER_DEFINED
                content = content.replace(marker.decode(), marker.swapcase().decode())
        reader.data.flush()
        (text := Path(own, text.name)).write_text(content, "utf-8")
        options = ["-f", text, "--no-escape", "--chunks", given.chunks, *context_of(given)]
        llama("perplexity", "-m", model, *options, "--kl-divergence-base", path)


def context_of(given: argparse.Namespace) -> list[object]:
    return ["-c", CONTEXT, "-b", CONTEXT, "-t", given.threads]


def divergence(path: Path, base: Path, given: argparse.Namespace) -> float:
    options = ["--kl-divergence-base", base, "--kl-divergence", *context_of(given)]
    # The last chunk's row has the running mean. On a busy machine the program may end before its
    # log is written.
    row = rf"^ *{given.chunks}(?: +\S+ ± +\S+){{2}} +(\S+) ±"
    for _ in range(3):
        if found := re.search(row, llama("perplexity", "-m", path, *options), re.M):
            return float(found[1])
    sys.exit(f"llama-perplexity gave no divergence for {path}.")


def against_preset(folder: Path, texts: list[Path], given: argparse.Namespace) -> None:
    original = made(folder / "f16.gguf", lambda path: write_original(path, given))
    sample = ["-f", folder / "matrix.txt", "--parse-special", "--no-escape", *context_of(given)]
    matrix = made(
        folder / "matrix.gguf",
        lambda path: llama("imatrix", "-m", original, *sample, "--no-ppl", "-o", path),
    )
    preset = made(
        folder / f"{given.preset}.gguf",
        lambda to: llama(
            "quantize", "--imatrix", matrix, original, to, given.preset, given.threads
        ),
    )
    bases = [
        made(
            text.with_suffix(f".{given.chunks}.kld"),
            lambda path, text=text: write_base(path, original, text, given),
        )
        for text in texts
    ]

    def divergences(path: Path) -> list[float]:
        return [divergence(path, base, given) for base in bases]

    kept = made(
        preset.with_suffix(f".{given.chunks}.json"),
        lambda path: path.write_text(json.dumps(divergences(preset))),
    )
    rows = {given.preset: (preset.stat().st_size, json.loads(kept.read_text()), "")}
    if not given.peers_only:
        size = given.size or f"{preset.stat().st_size}B"
        with tempfile.TemporaryDirectory() as empty:  # Its time includes writing the text.
            run, took = our_run(folder, "gguf", size, Path(empty), given)
        ours = run / "model" / "model.gguf"
        rows["automl"] = ours.stat().st_size, divergences(ours), took
    print_rows("bytes", rows)


def write_tokens(path: Path, given: argparse.Namespace) -> None:
    """What automl calibrates and trains on, and its price for the folder that the peers make."""
    settings = (f"effort={given.effort}", "export.formats=hf", "compress=bits", *FLOAT_HEAD)
    job = prepared(path.parent, given, *settings)
    values = [BITS if BITS in slot.values else slot.full for slot in job.space.slots]
    np.savez(path, tokens=train_tokens(job), size=int(job.space.cost(values)["bytes"]))


def bytes_in_blocks(folder: Path) -> int:
    """Of the linear layers' integers, scales and zero points."""
    total = 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names = (n for n in file.keys() if re.search(r"\.\d+\.", n))  # noqa: SIM118
            total += sum(t.nbytes for t in map(file.get_tensor, names) if t.ndim == 2)
    return total


def against_quantisers(folder: Path, texts: list[Path], given: argparse.Namespace) -> None:
    tokens = made(folder / f"tokens-{given.effort}.npz", lambda path: write_tokens(path, given))
    folders, facts = {}, {}
    for name in given.peers:
        own = folder / f"{name}-{given.effort}"
        if not (own / "made.json").exists() and given.quant:
            arguments = (name, given.model, tokens, own, given.threads)
            outside("peers_language_quantise.py", *arguments, python=given.quant)
        if not (own / "made.json").exists():
            sys.exit(f"There is no model from {name}. Give --quant, or see its error above.")
        label, *facts[label] = json.loads((own / "made.json").read_text())
        folders[label] = own
    if not given.peers_only:
        # With the peers' cache it has their very tokens, so its time is without writing them.
        size = f"{np.load(tokens)['size']}B"
        run, took = our_run(folder, "hf", size, folder / "cache", given, *FLOAT_HEAD)
        [stored] = run.glob("work/text-*.safetensors")
        with safe_open(stored, "np") as file:
            theirs = np.load(tokens)["tokens"]
            if not np.array_equal(file.get_tensor("tokens")[: len(theirs)], theirs):
                print(f"automl had other tokens than the peers. Delete {tokens} and their models.")
        folders["automl"] = run / "model" / "hf"
        facts["automl"] = [bytes_in_blocks(folders["automl"]), took]
    task = {"original": given.model, "chunks": given.chunks, "length": CONTEXT}
    task |= {"texts": list(map(str, texts)), "models": list(map(str, folders.values()))}
    if not outside("peers_language_judge.py", json.dumps(task), judged := folder / "judged.json"):
        sys.exit("Judging failed.")
    found = dict(zip(folders, json.loads(judged.read_text()), strict=True))
    print_rows("bytes in the blocks", {n: (facts[n][0], found[n], facts[n][1]) for n in folders})


def print_rows(sized: str, rows: dict[str, tuple[int, list[float], str]]) -> None:
    """automl's KL is also given as a share of the best peer's on each text."""
    best = np.min([each for name, (_, each, _) in rows.items() if name != "automl"], axis=0)
    table: list[list[Any]] = []
    for name, (size, divergences, took) in rows.items():
        shares = [f" ({share:.0%})" * (name == "automl") for share in divergences / best]
        cells = [f"{each:.4f}{share}" for each, share in zip(divergences, shares, strict=True)]
        table.append([name, f"{size:,}", *cells, took])
    print_table(["made by", sized, *(f"KL, {name}" for name in TEXTS), "to make"], table)


def main() -> None:
    parts = {"gguf": against_preset, "hf": against_quantisers}
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("part", choices=parts)
    options.add_argument("--wikitext", type=Path, required=True, help="WikiText-2's test text")
    options.add_argument("--chats", type=Path, required=True, help="JSON Lines with `messages`")
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options.add_argument("--preset", default="Q3_K_M", help="llama.cpp's, for gguf")
    options.add_argument("--size", help="for gguf, in place of the preset's own")
    options.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS), help="for hf")
    options.add_argument(
        "--quant", type=Path, help="the python of an environment with auto-round and llmcompressor"
    )
    options.add_argument("--effort", default="standard", help="as automl compress takes it")
    options.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="job overrides")
    options.add_argument("--chunks", type=int, default=8, help=f"of {CONTEXT} tokens in each text")
    options.add_argument("--threads", type=int, default=2, help="for the peers and llama.cpp")
    options.add_argument("--keep", type=Path, help="keep everything here, and reuse what is here")
    options.add_argument("--again", action="store_true", help="replace automl's kept run")
    options.add_argument("--peers-only", action="store_true", help="do not run automl")
    given = options.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(given.keep or temporary).absolute() / Path(given.model).name
        folder.mkdir(parents=True, exist_ok=True)
        parts[given.part](folder, judged_texts(folder, given), given)


if __name__ == "__main__":
    main()
