"""Which operation reads whose result in one eager forward pass. The model need not be traceable."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from automl.data.batch import Batch, run_model, tensors_in
from automl.models.cloning import named_tensors


@dataclass(eq=False)
class Step:
    """One call of a torch function, linked to the steps that it reads and that read it."""

    operation: str
    arguments: list[Tensor]
    output: Tensor
    modules: tuple[str, ...] = ()
    """The modules that were running, outermost first."""
    options: dict[int | str, Any] = field(default_factory=dict)
    """Its arguments, by position or keyword."""
    readers: list["Step"] = field(default_factory=list)
    sources: list["Step"] = field(default_factory=list)

    @property
    def only_reader(self) -> "Step | None":
        return self.readers[0] if len(self.readers) == 1 else None


@dataclass
class ModuleCall:
    """The steps that made a module's first argument and its result, where those are tensors."""

    source: Step | None
    steps_before: int
    result: Step | None = None
    """None also if the module only passed on what was made elsewhere."""


def operation_name(func: Callable[..., Any]) -> str:
    return str(getattr(func, "__name__", ""))


class Dataflow(TorchFunctionMode):
    """The steps of one forward pass, as a graph that lasts as long as this does.

    `Dataflow.of` records it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.module_calls: dict[str, list[ModuleCall]] = {}
        """In the order in which modules are entered, so an outer one precedes those inside it."""
        self.stored: dict[str, Tensor] = {}
        """After `drop_values`, what stands for each of the model's parameters and buffers."""
        self._running: list[str] = []
        self._makers: dict[int, Step] = {}
        self._uses: dict[int, list[Step]] = {}

    @classmethod
    @torch.no_grad()
    def of(cls, model: nn.Module, example: Batch) -> "Dataflow":
        flow, hooks = cls(), []
        for name, module in model.named_modules():
            hooks.append(module.register_forward_pre_hook(partial(flow._enter, name)))
            hooks.append(module.register_forward_hook(partial(flow._leave, name)))
        try:
            with flow:
                outputs = tensors_in(run_model(model, example.inputs))
        finally:
            for hook in hooks:
                hook.remove()
        flow._read(Step("output", outputs, outputs[0]))
        return flow

    def __del__(self) -> None:
        """Steps refer to each other, so every activation would stay until a garbage collection."""
        for step in self.steps:
            step.readers.clear()

    def uses(self, tensor: Tensor | None) -> list[Step]:
        """The steps that read this tensor."""
        return self._uses.get(id(tensor), [])

    def drop_values(self, model: nn.Module) -> None:
        """Leaves only the shape and type of each tensor, so that the graph is cheap to keep."""
        blanks: dict[int, Tensor] = {}

        def blank(tensor: Tensor) -> Tensor:
            if id(tensor) not in blanks:
                shape = () if tensor.is_nested else tensor.shape
                blanks[id(tensor)] = torch.empty(shape, dtype=tensor.dtype, device="meta")
            return blanks[id(tensor)]

        self.stored = {name: blank(tensor) for name, tensor in named_tensors(model).items()}
        for step in {*self.steps, *(each for own in self._uses.values() for each in own)}:
            step.arguments, step.output = list(map(blank, step.arguments)), blank(step.output)
            step.options = {}
        self._uses = {id(blanks[key]): steps for key, steps in self._uses.items()}
        self._makers = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        operation, outputs = operation_name(func), tensors_in(result)
        arguments = tensors_in((args, kwargs))
        idle_dropout = "dropout" in operation and result is arguments[0]
        if outputs and not idle_dropout:
            options = dict(enumerate(args)) | (kwargs or {})
            step = Step(operation, arguments, outputs[0], tuple(self._running), options)
            self._read(step)
            self.steps.append(step)
            self._makers[id(step.output)] = step
        return result

    def _read(self, step: Step) -> None:
        # Steps hold their tensors, so no id is used twice.
        for argument in step.arguments:
            self._uses.setdefault(id(argument), []).append(step)
            if maker := self._makers.get(id(argument)):
                maker.readers.append(step)
                step.sources.append(maker)

    def _enter(self, name: str, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._running.append(name)
        source = self._makers.get(id(args[0])) if args else None
        self.module_calls.setdefault(name, []).append(ModuleCall(source, len(self.steps)))

    def _leave(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        self._running.pop()
        call, maker = self.module_calls[name][-1], self._makers.get(id(output))
        call.result = maker if maker in self.steps[call.steps_before :] else None
