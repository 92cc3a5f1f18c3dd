"""Proves that removing a branch equals adding zero in its place, before it is ever removed."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from automl.analysis.dataflow import operation_name
from automl.analysis.layers import ADDITIONS, LAYER_OPERATIONS
from automl.analysis.tracing import quietly
from automl.data.batch import Batch, run_model, tensors_in
from automl.errors import InputError, first_line
from automl.methods.culprits import culprits
from automl.methods.depth.branches import Branch
from automl.models.attachments import remove_attachments
from automl.models.cloning import share_model, with_parameters
from automl.models.edits import apply_edit
from automl.models.randomised import randomised_copy
from automl.models.torch_state import seeded

_TOLERANCE, _CACHE_TOLERANCE = 1e-4, 1e-2
_VALUES_KEPT = 4096
_PROMPT_TOKENS, _NEW_TOKENS = 3, 3
_UNPROVABLE = "with random weights the model fails, varies or gives NaN, so nothing can be proved"


class _Watch(TorchFunctionMode):
    """Keeps some of each layer's outputs, and silences the given operands of additions."""

    def __init__(self, model: nn.Module, silenced: Collection[tuple[int, int]]) -> None:
        super().__init__()
        self._names = {id(tensor): name for name, tensor in model.named_parameters()}
        self._sides, self._additions = dict(silenced), 0
        self.results: dict[str, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operation, kwargs = operation_name(func), kwargs or {}
        if operation in ADDITIONS:
            if (side := self._sides.get(self._additions)) is not None:
                tensors_in((args, kwargs))[side].zero_()
            self._additions += 1
        result = func(*args, **kwargs)
        if operation in LAYER_OPERATIONS:
            self.keep(self._names.get(id(tensors_in((args, kwargs))[1])), result)
        return result

    def keep(self, name: str | None, values: Tensor) -> None:
        if name is not None:
            step = values.numel() // _VALUES_KEPT | 1
            self.results[name] = values.flatten()[::step].double().nan_to_num(torch.nan, 0, 0)


class _Prover:
    """Compares a model without some branches with one in which they run and count for nothing.

    It works on a copy with random parameters, as a trained branch may be all but silent.
    """

    def __init__(self, model: nn.Module, example: Batch) -> None:
        remove_attachments(bare := share_model(model))
        self._model: Any = randomised_copy(bare)
        self._example = example

    @torch.no_grad()
    def fault(self, branches: Sequence[Branch]) -> str | None:
        """What is wrong with removing these together, if anything."""
        try:
            shorter = self._without(branches)
            actual, expected = self._results(shorter, ()), self._results(self._model, branches)
            if not all(_agree(each, expected[name], _TOLERANCE) for name, each in actual.items()):
                return "other parts of the model need more of it than what it adds"
            if self._caches and not self._generates_alike(shorter):
                return "without it, the model would generate other tokens with its cache"
        except InputError as error:
            return str(error).partition(": ")[2].removesuffix(".")
        except Exception as error:  # The model's own code may raise anything.
            return f"the model fails without it: {first_line(error)}"
        return None

    @torch.no_grad()
    def unwatched_fault(self, branches: Sequence[Branch]) -> str | None:
        """Watching turns off torch's fused paths, and training has paths of its own."""
        for training in (False, True):
            if (error := self._raised(branches, training)) and not self._raised((), training):
                return f"the model fails{' in training' * training} without it: {error}"
        return None

    def _raised(self, branches: Sequence[Branch], training: bool) -> str | None:
        try:
            with seeded(0):
                run_model(self._without(branches).train(training), self._inputs())
        except Exception as error:
            return first_line(error)
        return None

    def _without(self, branches: Sequence[Branch]) -> nn.Module:
        model = with_parameters(self._model)
        for edit in (edit for branch in branches for edit in branch.edits):
            apply_edit(model, edit)
        return model

    def _inputs(self) -> Any:
        return self._example.map(torch.clone).inputs

    def _results(self, model: nn.Module, silenced: Sequence[Branch]) -> dict[str, Tensor]:
        watch = _Watch(model, [each.addition for each in silenced if each.addition])
        with ExitStack() as stack:
            for block in (each for each in silenced if each.addition is None):
                register = model.get_submodule(block.name).register_forward_hook
                stack.enter_context(register(_input_as_output, with_kwargs=True))
            inputs = self._inputs()
            with seeded(0), watch:
                outputs = run_model(model, inputs)
        for index, output in enumerate(tensors_in(outputs)):
            watch.keep(f"output {index}", output)
        return watch.results

    @cached_property
    def _caches(self) -> bool:
        """Whether it is a model of transformers that generates text with a cache."""
        try:
            return bool(self._model.can_generate()) and self._generates_alike(self._model)
        except Exception:
            return False

    def _generates_alike(self, model: Any) -> bool:
        prompt = self._example.inputs["input_ids"][:1, :_PROMPT_TOKENS]
        options = dict.fromkeys(("min_new_tokens", "max_new_tokens"), _NEW_TOKENS)
        options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        with quietly():
            cached, plain = (model.generate(prompt, use_cache=c, **options) for c in (True, False))
        return _agree(torch.cat(cached.logits), torch.cat(plain.logits), _CACHE_TOLERANCE)


def _input_as_output(module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
    source = tensors_in((args, kwargs))[0]
    return (source, *output[1:]) if isinstance(output, tuple) else source


def _agree(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).norm() <= tolerance * expected.norm())


_Check = Callable[[Sequence[Branch]], str | None]


def prove_branches(model: nn.Module, example: Batch, branches: Sequence[Branch]) -> list[Branch]:
    """The branches with the simplest edits that are right, and frozen where none are."""
    if not branches:
        return []
    prover = _Prover(model, example)
    simplest = [replace(b, edits=(b.simpler,)) if b.simpler else b for b in branches]
    if not (faults := _faults(prover, simplest)):
        return simplest
    if prover.fault(()):
        return [replace(branch, frozen=_UNPROVABLE) for branch in branches]
    pairs = list(zip(branches, simplest, strict=True))
    chosen = [branch if branch.name in faults else simple for branch, simple in pairs]
    if chosen != simplest:
        faults = _faults(prover, chosen)
    return [replace(branch, frozen=faults.get(branch.name)) for branch in chosen]


def _faults(prover: _Prover, branches: Sequence[Branch]) -> dict[str, str]:
    """Every second block goes while its neighbours stay, which may need something of it."""
    blocks = list(dict.fromkeys(each.block or each.name for each in branches))
    halves = [[b for b in branches if (b.block or b.name) in blocks[odd::2]] for odd in (0, 1)]
    # Every second branch, in turn, parts a block's attention from its MLP.
    halves += [list(branches[odd::2]) for odd in (0, 1) if len(blocks) < len(branches)]
    faults: dict[str, str] = {}
    trials: list[tuple[_Check, Sequence[Branch]]] = [(prover.fault, half) for half in halves]
    trials += [(prover.unwatched_fault, each) for each in (*halves[2:], branches)]
    for check, trial in trials:
        doubted = [each for each in trial if each.name not in faults]
        faults |= {branch.name: fault for branch, fault in culprits(check, doubted)}
    return faults
