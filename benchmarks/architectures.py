"""The corpus of architectures, built with random weights and with nothing downloaded."""

from typing import Any

import torch
from torch import nn

from automl.data.batch import Batch
from automl.models.huggingface import make_compressible
from automl.models.randomised import randomised_copy

TORCHVISION = (
    "alexnet vgg11_bn squeezenet1_1 googlenet inception_v3 resnet18 resnext50_32x4d densenet121 "
    "mobilenet_v2 mobilenet_v3_small mnasnet0_5 shufflenet_v2_x0_5 regnet_x_400mf regnet_y_400mf "
    "efficientnet_b0 efficientnet_v2_s convnext_tiny vit_b_32 swin_t swin_v2_t maxvit_t "
    "wide_resnet50_2"
)
TIMM = (
    "resnet10t seresnet18 skresnet18 resnest14d repvgg_a0 dla34 ese_vovnet19b_dw ghostnet_050 "
    "lcnet_035 tf_efficientnet_lite0 mobilenetv4_conv_small_035 convnext_atto convnextv2_atto "
    "vit_tiny_patch16_224 deit_tiny_distilled_patch16_224 swin_tiny_patch4_window7_224 "
    "mobilevit_xxs poolformer_s12 mixer_s32_224 levit_128s"
)
TRANSFORMERS = "bert distilbert roberta gpt2 llama vit"
CORPUS = [
    f"{library}:{name}"
    for library, names in (("torchvision", TORCHVISION), ("timm", TIMM), ("hf", TRANSFORMERS))
    for name in names.split()
]
_TOKENS, _CLASSES, _SAMPLES = 64, 10, 48


def _transformer(
    kind: str, layers: int, width: int, side: int, count: int
) -> tuple[nn.Module, Batch]:
    """The library's own class at this size, and so many inputs."""
    import transformers

    sizes: dict[str, Any] = {"num_hidden_layers": layers, "hidden_size": width}
    sizes["num_attention_heads"] = 8
    sizes[{"distilbert": "hidden_dim", "gpt2": "n_inner"}.get(kind, "intermediate_size")] = (
        4 * width
    )
    if kind == "vit":
        config = transformers.AutoConfig.for_model(kind, image_size=side, **sizes)
        model = transformers.AutoModelForImageClassification.from_config(config)
        return model, Batch({"pixel_values": torch.randn(count, 3, side, side)})
    sizes |= {"num_key_value_heads": 4} if kind == "llama" else {}
    config = transformers.AutoConfig.for_model(kind, use_cache=False, pad_token_id=0, **sizes)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    make_compressible(model)
    mask = (torch.arange(_TOKENS) < torch.tensor([[_TOKENS], [_TOKENS // 2]] * (count // 2))).long()
    tokens = torch.randint(3, 1000, mask.shape) * mask
    return model, Batch({"input_ids": tokens, "attention_mask": mask})


@torch.no_grad()
def build_small(source: str) -> tuple[nn.Module, Batch]:
    """The same code at a small size, with weights that all matter, and samples for it.

    Images have 64 pixels, a stage at most two blocks, and the classifier ten classes.
    """
    library, name = source.split(":")
    if library == "hf":
        model, samples = _transformer(name, layers=2, width=32, side=32, count=_SAMPLES)
    else:
        side = 96 if name == "inception_v3" else 64
        model = (_small_timm if library == "timm" else _small_torchvision)(name, side)
        # Images whose colours differ, or a global pool would give them all the same outputs.
        samples = Batch(torch.randn(_SAMPLES, 3, side, side) + torch.randn(_SAMPLES, 3, 1, 1))
        _shorten(model)
    model = randomised_copy(model).eval()
    norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        model(samples.inputs)
    return model.eval(), samples


def _small_timm(name: str, side: int) -> nn.Module:
    import timm

    sized = {"img_size": side} if name.startswith(("vit", "deit", "swin", "mixer", "levit")) else {}
    return timm.create_model(name, num_classes=_CLASSES, **sized)


def _small_torchvision(name: str, side: int) -> nn.Module:
    import torchvision

    if name == "vit_b_32":
        return torchvision.models.VisionTransformer(side, 32, 2, 4, 64, 256, num_classes=_CLASSES)
    if name == "maxvit_t":
        stages = [32, 32, 64, 64], [1, 1, 2, 1]
        return torchvision.models.MaxVit(
            (side, side), 32, 2, *stages, 16, 0.2, num_classes=_CLASSES
        )
    if name == "densenet121":
        return torchvision.models.DenseNet(block_config=(2, 2, 2, 2), num_classes=_CLASSES)
    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    model: Any = torchvision.models.get_model(name, num_classes=_CLASSES, **options)
    if name in ("alexnet", "vgg11_bn"):  # Their classifiers have most of their weights.
        first, second, last = (n for n, m in enumerate(model.classifier) if type(m) is nn.Linear)
        model.classifier[first] = nn.Linear(model.classifier[first].in_features, 64)
        model.classifier[second], model.classifier[last] = (
            nn.Linear(64, 64),
            nn.Linear(64, _CLASSES),
        )
    return model


def _shorten(model: nn.Module) -> None:
    """Leaves two blocks of each stage: the one that changes the shape, and one that keeps it."""
    for stage in list(model.modules()):
        if type(stage).__name__ == "SequentialAppendList":  # VoVNet concatenates all its outputs.
            continue
        if isinstance(stage, nn.Sequential | nn.ModuleList) and len(stage) > 2:
            shapes = [[each.shape for each in block.parameters()] for block in stage]
            if shapes[1] and all(each == shapes[1] for each in shapes[2:]):
                del stage[2:]
