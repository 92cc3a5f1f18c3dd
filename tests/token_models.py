"""Tiny transformer encoders of several libraries, with data for them."""

from types import SimpleNamespace

import timm
import torch
import torchvision
import transformers
from building import noise
from torch import nn
from torch.utils.data import StackDataset

from automl.models.pooling import with_pooling
from automl.runs.model_card import PoolingCard

SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 64,
    "initializer_range": 0.2,
}
PICTURE = {"image_size": 24, "patch_size": 4}


def vit(name="vit_tiny_patch16_224", **options):
    torch.manual_seed(0)
    sizes = {"img_size": 24, "patch_size": 4, "embed_dim": 32, "depth": 3, "num_heads": 2}
    model = timm.create_model(name, num_classes=5, **sizes | options).eval()
    for weight in (each for each in model.parameters() if each.ndim > 1):
        torch.nn.init.normal_(weight, std=0.2)
    return model


def of_transformers(name, config, **options):
    torch.manual_seed(0)
    return getattr(transformers, name)(getattr(transformers, config)(**SIZES | options)).eval()


def bert(name="BertForSequenceClassification"):
    return of_transformers(name, "BertConfig", vocab_size=50)


def embedder():
    return with_pooling(bert("BertModel"), PoolingCard(modes=("mean",)))


def clip_text():
    ends = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
    model = of_transformers("CLIPTextModel", "CLIPTextConfig", **ends)
    return with_pooling(model, PoolingCard(modes=("mean",)))


def torchvision_vit():
    torch.manual_seed(0)
    model = torchvision.models.VisionTransformer(24, 4, 3, 2, 32, 64, num_classes=5).eval()
    for weight in (each for each in model.parameters() if each.ndim > 1):
        nn.init.normal_(weight, std=0.2)
    return model


class OwnBlock(nn.Module):
    """As users write one: it norms each argument anew, and is given weights that it ignores."""

    def __init__(self, **options):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(32), nn.MultiheadAttention(32, 2, **options)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x, src_key_padding_mask, **_):
        x = x + self.attention(self.norm(x), self.norm(x), self.norm(x), src_key_padding_mask)[0]
        return x + self.mlp(x)


class OwnEncoder(nn.Module):
    """A classifier or a tagger of texts, on `nn.TransformerEncoder` or on `OwnBlock`s."""

    def __init__(self, *, batch_first=True, tags=False, own_blocks=False, **options):
        super().__init__()
        torch.manual_seed(0)
        self.batch_first, self.tags = batch_first, tags
        self.words, self.places = nn.Embedding(50, 32), nn.Embedding(512, 32)
        layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
        if own_blocks:
            self.encoder.layers = nn.ModuleList(
                OwnBlock(batch_first=batch_first, **options) for _ in range(3)
            )
            for block in self.encoder.layers:
                block.self_attn = SimpleNamespace(batch_first=batch_first)
        self.head = nn.Linear(32, 5)
        for weight in (each for each in self.encoder.parameters() if each.ndim > 1):
            nn.init.normal_(weight, std=0.2)
        self.eval()

    def forward(self, input_ids, attention_mask):
        x = self.words(input_ids) + self.places(torch.arange(input_ids.shape[1]))
        x = x if self.batch_first else x.transpose(0, 1)
        x = self.encoder(x, src_key_padding_mask=attention_mask == 0)
        x = x if self.batch_first else x.transpose(0, 1)
        return self.head(x if self.tags else x[:, 0])


def pictures(count=64):
    return noise(3, 24, 24, count=count)


def text_batch(count, length=16, seed=0):
    """Each starts with the same token, and the first fills the batch."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, length + 1, (count, 1), generator=generator)
    lengths[0] = length
    mask = (torch.arange(length) < lengths).long()
    ids = torch.randint(2, 50, (count, length), generator=generator) * mask
    ids[:, 0] = 1
    return {"input_ids": ids, "attention_mask": mask}


def texts(count=64):
    return StackDataset(**text_batch(count))


class Towers(torch.nn.Module):
    """CLIP's two towers, with each text's vector beside its image's."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        text = SIZES | {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 49}
        config = transformers.CLIPConfig(text_config=text, vision_config=SIZES | PICTURE)
        self.clip = transformers.CLIPModel(config).eval()

    def forward(self, input_ids, attention_mask, pixel_values):
        is_end = attention_mask.cumsum(1) == attention_mask.sum(1, keepdim=True)
        outputs = self.clip(
            input_ids.clamp_max(48).masked_fill(is_end, 49), pixel_values, attention_mask
        )
        return torch.cat([outputs.text_embeds, outputs.image_embeds], 1)
