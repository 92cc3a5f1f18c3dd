"""What a report's snippets need to know of a model, and the snippet that prepares its inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from automl.data.batch import Batch, call_arguments, tensors_in
from automl.models.huggingface import is_language_model
from automl.models.precision import dtype_name, dtypes_of
from automl.runs.result import MODEL_FOLDER

_USUAL_WHITES = {"I;16": 65535, "I": 65535, "F": 1}


@dataclass(frozen=True)
class TextForm:
    """How the job's texts became tokens."""

    longest: int | None
    """The tokens to which they are cut."""
    pads: bool = False
    """Whether they must be filled up to that length."""
    is_pair: bool = False
    is_chat: bool = False
    lower_case: bool = False


@dataclass(frozen=True)
class Usage:
    """A delivered model with its kind of inputs. Snippets run in the run's folder.

    `preparation` leaves NumPy arrays in `inputs`: a dict if the model takes keywords, else a list.
    """

    model: nn.Module
    example: Batch
    preprocessing: Mapping[str, Any]
    text: TextForm | None = None
    batch_size: int = 1
    whites: Mapping[str, int] = field(default_factory=dict)
    """By Pillow's mode, the value of white in the job's images of more than 8 bits."""

    @property
    def has_tokenizer(self) -> bool:
        return self.text is not None

    @property
    def takes_keywords(self) -> bool:
        return isinstance(self.example.inputs, Mapping)

    @property
    def takes_floats(self) -> bool:
        return any(each.is_floating_point() for each in self._tensors)

    @property
    def torch_arguments(self) -> str:
        """Code that passes `inputs` to a torch module, as the arguments of a call."""
        dtype, tensor = dtypes_of(self.model).usual, "torch.from_numpy(x)"
        if dtype != torch.float32 and self.takes_floats:
            tensor = f"{tensor}.to(torch.{dtype_name(dtype)}) if x.dtype.kind == 'f' else {tensor}"
        if isinstance(self.example.inputs, list):
            tensor = f"list({tensor})"
        if self.takes_keywords:
            return f"**{{name: {tensor} for name, x in inputs.items()}}"
        return f"*[{tensor} for x in inputs]"

    def preparation(self) -> str:
        """The snippet for the general readers' inputs: text, images, or else arrays."""
        if self.text is not None:
            return self._text(self.text)
        if self._is_image():
            return self._image()
        arrays = [f"np.zeros({self._shape(t)}, np.{dtype_name(t.dtype)})" for t in self._tensors]
        lines = [
            "import numpy as np",
            "",
            "# Put your samples here, prepared as the job's data is.",
        ]
        if len(arrays) > 1:
            return "\n".join([*lines, self._gathered(arrays)])
        return "\n".join([*lines, f"x = {arrays[0]}", *self._normalising(), self._gathered(["x"])])

    @property
    def _tensors(self) -> list[Tensor]:
        """Of a list of samples, as a detector takes, the first stands for a batch."""
        tensors = tensors_in(call_arguments(self.example.inputs))
        return [tensors[0].unsqueeze(0)] if isinstance(self.example.inputs, list) else tensors

    def _shape(self, tensor: Tensor) -> tuple[int, ...]:
        return (self.batch_size, *tensor.shape[1:])

    def _gathered(self, arrays: list[str]) -> str:
        if not self.takes_keywords:
            return f"inputs = [{', '.join(arrays)}]"
        names = (
            n for n, each in call_arguments(self.example.inputs)[1].items() if tensors_in(each)
        )
        items = (f"{name!r}: {array}" for name, array in zip(names, arrays, strict=False))
        return f"inputs = {{{', '.join(items)}}}"

    def _text(self, form: TextForm) -> str:
        times = f" * {self.batch_size}" if self.batch_size > 1 else ""
        columns = {"texts": "Your text."} | ({"pairs": "Its pair."} if form.is_pair else {})
        options = ['padding="max_length"' if form.pads else "padding=True"]
        options += [f"truncation=True, max_length={form.longest}"] if form.longest else []
        lines = [
            "from transformers import AutoTokenizer\n",
            f'tokenizer = AutoTokenizer.from_pretrained("{MODEL_FOLDER}")',
        ]
        if is_language_model(self.model) and form.pads:
            lines.append('tokenizer.padding_side = "right"')
        if form.is_chat:
            options.append("add_special_tokens=False")
            lines += [
                'tokenizer.truncation_side = "left"',
                'messages = [{"role": "user", "content": "Your text."}]',
                'asks = messages[-1]["role"] != "assistant"',
                "text = tokenizer.apply_chat_template(messages, tokenize=False, "
                "add_generation_prompt=asks)",
                f"texts = [text]{times}",
            ]
        else:
            lines += [f'{name} = ["{text}"]{times}' for name, text in columns.items()]
        if form.lower_case:
            lines += [f"{name} = [text.lower() for text in {name}]" for name in columns]
        lines += [
            f'encoded = tokenizer({", ".join(columns)}, return_tensors="np",',
            f"                    {', '.join(options)})",
            f"names = {list(self.example.inputs)}",
            "inputs = {name: encoded[name] for name in names}",
        ]
        return "\n".join(lines)

    def _is_image(self) -> bool:
        """Whether the samples were pixels of 0 to 255, which the job scaled and normalised."""
        if self.preprocessing.get("channels") not in (1, 3) or len(self._tensors) > 1:
            return False
        std, mean = (
            torch.tensor(self.preprocessing.get(key) or [usual]).view(-1, 1, 1)
            for key, usual in (("std", 1.0), ("mean", 0.0))
        )
        pixels = 255 * (self._tensors[0] * std + mean)
        return bool((pixels - pixels.round().clamp(0, 255)).abs().max() < 0.01)

    def _image(self) -> str:
        settings = self.preprocessing
        (height, width), resize = settings["size"] or (0, 0), settings.get("resize")
        how = f"Image.{settings['interpolation'].upper()}"
        fitting = [f"image = image.resize(({width}, {height}), {how})"] if width else []
        if settings["crop"] and width:
            shorter = f", {resize} / min(image.size)" if resize else ""
            fitting = [
                f"scale = max({width} / image.width, {height} / image.height{shorter})",
                f"image = image.resize([int(side * scale + 1e-6) for side in image.size], {how})",
                f"left = round((image.width - {width}) / 2)",
                f"top = round((image.height - {height}) / 2)",
                f"image = image.crop((left, top, left + {width}, top + {height}))",
            ]
        mode = "RGB" if settings["channels"] == 3 else "L"
        lines = [
            "import numpy as np\nfrom PIL import Image, ImageOps\n",
            'image = ImageOps.exif_transpose(Image.open("photo.jpg"))',
            f"if white := {_USUAL_WHITES | dict(self.whites)}.get(image.mode[:4]):  # Over 8 bits.",
            "    pixels = np.rint(np.asarray(image) * (255 / white))",
            "    image = Image.fromarray(pixels.astype(np.uint8))",
            f'image = image.convert("{mode}")',
            *fitting,
            "x = np.atleast_3d(image).transpose(2, 0, 1).astype(np.float32) / 255",
            *self._normalising(),
            f"x = np.stack([x]{f' * {self.batch_size}' if self.batch_size > 1 else ''})"
            f"  # {list(self._shape(self._tensors[0]))}",
            self._gathered(["x"]),
        ]
        return "\n".join(lines)

    def _normalising(self) -> list[str]:
        shape = ", 1" * (self._tensors[0].ndim - 2)
        return [
            f"x {sign}= np.float32({[round(each, 6) for each in values]}).reshape(-1{shape})"
            for key, sign in (("mean", "-"), ("std", "/"))
            if (values := self.preprocessing.get(key))
        ]
