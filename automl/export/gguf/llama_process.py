"""A program that gives llama.cpp's logits for the tokens that it is sent.

Its arguments are libggml, libllama, a GGUF file and a number of threads. It first writes the size
of the vocabulary. Then it reads a count and so many tokens, and writes their logits, until its
input ends. Tokens with a negative count continue the text before them.
It is a process of its own as llama.cpp aborts on an error, and brings its own OpenMP and BLAS.
"""

import ctypes
import os
import sys
from ctypes import POINTER, Structure, c_bool, c_char_p, c_int32, c_uint32, c_void_p
from pathlib import Path
from typing import Any

_LEAST_CONTEXT = 256


class _ModelSettings(Structure):
    """Only the leading fields are named. The others change between releases, and pass unread."""

    _fields_ = (("devices", POINTER(c_void_p)), ("others", c_void_p * 128))


class _ContextSettings(Structure):
    _fields_ = (
        *((name, c_uint32) for name in ("n_ctx", "n_batch")),
        ("others", c_void_p * 128),
    )


class _Batch(Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        *((name, c_void_p) for name in ("token", "embd", "pos", "n_seq_id", "seq_id")),
        ("logits", c_char_p),
    )


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "llama_model_default_params": (_ModelSettings,),
    "llama_model_load_from_file": (c_void_p, c_char_p, _ModelSettings),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_vocab_n_tokens": (c_int32, c_void_p),
    "llama_context_default_params": (_ContextSettings,),
    "llama_init_from_model": (c_void_p, c_void_p, _ContextSettings),
    "llama_free": (None, c_void_p),
    "llama_set_n_threads": (None, c_void_p, c_int32, c_int32),
    "llama_get_memory": (c_void_p, c_void_p),
    "llama_memory_clear": (None, c_void_p, c_bool),
    "llama_decode": (c_int32, c_void_p, _Batch),
    "llama_get_logits": (c_void_p, c_void_p),
}


_CPU = 0


def _load_back_ends(library: str) -> None:
    """conda-forge links them in. Releases put them beside ggml, and Homebrew where ggml knows."""
    ggml = ctypes.CDLL(library)
    ggml.ggml_backend_dev_by_type.restype = c_void_p
    for folder in (os.fsencode(Path(library).parent), None):
        if not ggml.ggml_backend_dev_by_type(_CPU):
            ggml.ggml_backend_load_all_from_path(folder)


def _load(library: str) -> Any:
    llama = ctypes.CDLL(library)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(llama, name)
        function.restype, function.argtypes = result, arguments
    llama.llama_backend_init()
    return llama


def main(ggml: str, library: str, path: str, threads: str) -> None:
    _load_back_ends(ggml)
    llama, tokens_in, logits_out = _load(library), sys.stdin.buffer, sys.stdout.buffer
    settings = llama.llama_model_default_params()
    settings.devices = (c_void_p * 1)()  # No GPU.
    if not (model := llama.llama_model_load_from_file(os.fsencode(path), settings)):
        sys.exit(1)
    words = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    logits_out.write(bytes(c_int32(words)))
    logits_out.flush()
    context, room = None, 0
    while header := tokens_in.read(4):
        signed = c_int32.from_buffer_copy(header).value
        count = abs(signed)
        tokens = (c_int32 * count).from_buffer_copy(tokens_in.read(4 * count))
        if count > room:
            llama.llama_free(context)
            sizes = llama.llama_context_default_params()
            sizes.n_batch = room = count
            sizes.n_ctx = max(count, _LEAST_CONTEXT)
            context = llama.llama_init_from_model(model, sizes)
            llama.llama_set_n_threads(context, int(threads), int(threads))
        if signed > 0:
            llama.llama_memory_clear(llama.llama_get_memory(context), False)
        batch = _Batch(n_tokens=count, token=ctypes.addressof(tokens), logits=b"\1" * count)
        if llama.llama_decode(context, batch):
            sys.exit(1)
        logits = (ctypes.c_float * (count * words)).from_address(llama.llama_get_logits(context))
        logits_out.write(memoryview(logits))
        logits_out.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
