"""An embedding model's second output in ONNX, which sentence-transformers pools by itself."""

from typing import Any

from automl.models.pooling import EMBEDDING, Pooling

TOKENS = "last_hidden_state"
_CLASSES = "pkg.torch.onnx.class_hierarchy"


def add_token_outputs(graph: Any) -> None:
    """Makes what the pooling reads an output. The graph must still have the exporter's metadata."""
    if [each.name for each in graph.outputs] != [EMBEDDING]:
        return
    kind = f"{Pooling.__module__}.{Pooling.__name__}"
    pooling = [node for node in graph if kind in node.metadata_props.get(_CLASSES, "")]
    read = (each for node in pooling for each in node.inputs if each and each.shape is not None)
    tokens = next((v for v in read if len(v.shape) == 3 and v.producer() not in pooling), None)
    if tokens is not None:
        tokens.name = TOKENS
        graph.outputs.append(tokens)


def own_outputs(names: list[str]) -> list[str]:
    """Those of a file's outputs that the model itself gives."""
    return names[:1] if names == [EMBEDDING, TOKENS] else names
