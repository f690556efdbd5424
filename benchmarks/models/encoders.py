"""Models of text, images and sound, through Relax."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel

from tvm_tile.relax.onnx import from_onnx

from .report import Case
from .through_relax import build, build_exported


def minilm() -> Iterator[Case]:
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    run, note = build(lambda: from_onnx(path))
    for batch, length, goal in (1, 128, "1.05x"), (1, 512, "1.05x"), (1, 11, ""), (7, 45, ""):
        tokens = torch.randint(1000, 20000, (batch, length))
        mask = (torch.arange(length) < length - 5 * torch.arange(batch)[:, None]).long()
        inputs = tokens, mask, torch.zeros_like(tokens)
        feeds = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
        peers = {"ONNX Runtime": lambda: session.run(None, feeds)[0]}
        yield Case(f"MiniLM from ONNX, {batch} x {length}", partial(run, *inputs), peers, goal, note=note)


def _exported(
    title: str, name: str, example: Callable[[], torch.Tensor], goal: str = "", part: str = ""
) -> Iterator[Case]:
    model, x = AutoModel.from_pretrained(name, dtype=torch.float32).get_submodule(part).eval(), example()
    run, note = build_exported(model, (x,))
    peers = {"PyTorch": partial(_first_output, model, x)}
    if x.ndim == 4:
        turned = copy.deepcopy(model).to(memory_format=torch.channels_last)
        peers["channels last"] = partial(_first_output, turned, x.to(memory_format=torch.channels_last))
    yield Case(title, partial(run, x), peers, goal, note=note)


def _first_output(model: torch.nn.Module, x: torch.Tensor) -> Any:
    return model(x)[0]


_image = partial(torch.randn, 1, 3, 224, 224)
_spectrogram = partial(torch.randn, 1, 80, 3000)
_waveform = partial(torch.randn, 1, 64000)
_tokens = partial(torch.randint, 30000, (1, 200))

MODELS: dict[str, Callable[[], Iterator[Case]]] = {
    "minilm": minilm,
    "dinov2": partial(_exported, "DINOv2-small", "facebook/dinov2-small", _image, "1.15x"),
    "whisper": partial(
        _exported, "Whisper-tiny's encoder", "openai/whisper-tiny", _spectrogram, "1.15x", "encoder"
    ),
    "resnet": partial(_exported, "ResNet-50", "microsoft/resnet-50", _image, "0.9x"),
    # No kernel, plan or pattern was tuned on these.
    "vit": partial(_exported, "ViT-base", "google/vit-base-patch16-224", _image),
    "wav2vec2": partial(_exported, "wav2vec2-base, 4 s", "facebook/wav2vec2-base-960h", _waveform),
    "t5": partial(
        _exported, "FLAN-T5-small's encoder, 200 tokens", "google/flan-t5-small", _tokens, part="encoder"
    ),
}
