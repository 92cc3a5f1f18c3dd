"""Runs a GGUF file in llama.cpp, so that the report's score and times are its own."""

import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch
from torch import Tensor

from automl.export.gguf import llama_process
from automl.methods.gguf.ggml import llama_library


class LlamaRunner:
    """A GGUF file, loaded by llama.cpp on the CPU in a process that ends with this object."""

    def __init__(self, path: Path, threads: int) -> None:
        resources = ExitStack()
        weakref.finalize(self, resources.close)
        self._log = resources.enter_context(TemporaryFile())  # noqa: SIM115
        arguments = [llama_process.__file__, *map(llama_library, ("ggml", "llama")), path, threads]
        self._process: Any = resources.enter_context(
            subprocess.Popen(
                [sys.executable, "-I", "-S", *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
            )
        )
        resources.callback(self._process.kill)
        self._words = int(self._read(torch.empty(1, dtype=torch.int32)))

    def __call__(self, inputs: Any) -> list[Tensor]:
        """The logits of each token. Those of padding are zero."""
        named = inputs if isinstance(inputs, dict) else {"input_ids": inputs}
        ids = named["input_ids"].cpu()
        real = named.get("attention_mask", torch.ones_like(ids)).cpu().bool()
        logits = torch.zeros(*ids.shape, self._words)
        for row, tokens, is_real in zip(logits, ids, real, strict=True):
            if count := int(is_real.sum()):
                self._send([count, *tokens[is_real].tolist()])
                first = int(is_real.int().argmax())
                self._read(row[first : first + count])
        return [logits]

    def decode(self, tokens: Sequence[int]) -> Tensor:
        logits = torch.empty(self._words)
        for place, token in enumerate(tokens):
            self._send([-1 if place else 1, token])
            self._read(logits)
        return logits

    def _send(self, numbers: Sequence[int]) -> None:
        self._process.stdin.write(torch.tensor(numbers, dtype=torch.int32).numpy().tobytes())
        self._process.stdin.flush()

    def _read(self, into: Tensor) -> Tensor:
        if self._process.stdout.readinto(into.numpy()) < into.nbytes:
            status = self._process.wait()
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").splitlines() or [""]
            cause = next((line for line in lines if "error" in line.lower()), lines[-1])
            raise RuntimeError(f"llama.cpp ended with status {status}: {cause}")
        return into
