"""Mixtures of experts: modules that are built alike, of which a router picks some for each row.

One pass shows only the experts that its samples reach. The others are known by their likeness.
"""

from collections.abc import Collection, Iterator

from torch import nn

from automl.analysis.dataflow import Dataflow, Step
from automl.models.experts import Experts

_LISTS = (nn.ModuleList, nn.ModuleDict, Experts)
_CHOICES = frozenset({"argmax", "argmin", "topk", "max", "sort", "argsort", "multinomial"})


def mixtures_in(flow: Dataflow, model: nn.Module, picked: Collection[str]) -> list[list[str]]:
    """The names of each mixture's experts. `picked` are the layers that read picked rows."""
    chooses = [order for order, step in enumerate(flow.steps) if step.operation in _CHOICES]
    around_picked = {
        name.rsplit(".", depth)[0] for name in picked for depth in range(name.count(".") + 1)
    }
    mixtures, within = list[list[str]](), tuple[str, ...]()
    for name, module in model.named_modules():
        if not isinstance(module, _LISTS) or name.startswith(within):
            continue
        for alike in _alike(name, module):
            ran = [each for each in alike if each in flow.module_calls]
            if not ran:
                continue
            # A router that picks in Python leaves no trace but its choice and the idle experts.
            start = flow.module_calls[ran[0]][0].steps_before
            is_routed = len(ran) < len(alike) and any(order < start for order in chooses)
            is_routed = is_routed or around_picked.issuperset(ran)
            if isinstance(module, Experts) or (is_routed and _run_side_by_side(flow, ran)):
                mixtures.append(alike)
                within += (f"{name}.",)
    return mixtures


def _alike(name: str, parent: nn.Module) -> Iterator[list[str]]:
    """Sets of several children with one class, and with weights of the same shapes."""
    kinds: dict[object, list[str]] = {}
    for key, child in parent.named_children():
        if shapes := tuple((own, each.shape) for own, each in child.named_parameters()):
            kinds.setdefault((type(child), shapes), []).append(f"{name}.{key}".lstrip("."))
    return (names for names in kinds.values() if len(names) > 1)


def _run_side_by_side(flow: Dataflow, modules: Collection[str]) -> bool:
    """Whether none of the modules reads what another gave, as each of a stack's blocks does."""
    names, sources = set(modules), dict[Step, frozenset[str]]()
    for step in flow.steps:
        earlier = frozenset[str]().union(*(sources.get(each, ()) for each in step.sources))
        own = names.intersection(step.modules)
        if own and earlier - own:
            return False
        if own or earlier:
            sources[step] = earlier | own
    return True
