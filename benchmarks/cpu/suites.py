"""Which cases are timed, and the goals."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from . import cases
from .cases import Case


@dataclass(frozen=True)
class Suite:
    make: Callable[[str], Case]
    names: Sequence[str]
    goal: float | None
    """For the geometric mean of the fastest peer's time over ours."""
    floor: float | None = None
    """For each case's ratio."""
    seed: int | None = None
    """What a sweep's names were drawn from."""


LAYERS = {
    "MiniLM up": (1536, 384),
    "BERT up": (3072, 768),
    "BERT down": (768, 3072),
    "Qwen2.5-0.5B down": (896, 4864),
    "Llama-3.2-1B query": (2048, 2048),
    "Llama-3-8B query": (4096, 4096),
}
"""N and K."""
IN_THE_MANUAL = (
    *("sweep", "sweep-packed", "sweep-quantized", "sweep-quantized-int8", "sweep-attention", "sweep-rows"),
    *("sweep-rows-backward", "sweep-reduce", "sweep-conv", "sweep-attention-training"),
    *("experts", "conv-resnet", "conv-mobilenet", "attention-training-window"),
    *("layers", "layers-packed", "matmul-bf16", "matmul-f16", "attention-causal", "attention-window"),
)
ROWS = (1, 8, 128, 1024)
RESNET_50 = (
    "1x3x224x224 filters=64 window=7 stride=2",
    "1x64x56x56 filters=64 window=3",
    "1x64x56x56 filters=256",
    "1x128x56x56 filters=128 window=3 stride=2",
    "1x256x56x56 filters=512 stride=2",
    "8x128x28x28 filters=128 window=3",
    "1x256x14x14 filters=256 window=3",
    "8x1024x14x14 filters=256",
    "1x512x7x7 filters=512 window=3",
    "1x512x7x7 filters=2048",
)
MOBILENET_V2 = (
    "1x3x224x224 filters=32 window=3 stride=2",
    "1x32x112x112 filters=32 window=3 groups=32",
    "1x16x112x112 filters=96",
    "1x96x112x112 filters=96 window=3 stride=2 groups=96",
    "8x192x28x28 filters=192 window=3 groups=192",
    "1x384x14x14 filters=384 window=3 groups=384",
    "1x576x14x14 filters=96",
    "1x960x7x7 filters=960 window=3 groups=960",
)


def _length(rng: random.Random, least: int, most: int) -> int:
    """Spread evenly over its logarithm, and as often a round number as not."""
    length = round(least * (most / least) ** rng.random())
    if length < 64 or rng.random() < 0.5:
        return length
    return rng.choice([length // 64 * 64, 1 << length.bit_length() - 1])


def _random_product(rng: random.Random) -> str:
    """Sizes, orders and pitches, with enough work to dwarf the call."""
    m = n = k = 0
    while not 2**23 <= max(m, 8) * n * k <= 2**31:
        m, n, k = _length(rng, 1, 2048), _length(rng, 64, 5000), _length(rng, 64, 5000)
    at, bt = rng.random() < 0.2, rng.random() < 0.6
    words = [f"{m}x{n}x{k}"]
    for operand, transposed, length in (("a", at, m if at else k), ("b", bt, k if bt else n)):
        if transposed:
            words.append(f"{operand}t")
        if rng.random() < 0.3:
            pitch = rng.choice([1 << length.bit_length(), length + rng.randint(1, 64)])
            words.append(f"ld{operand}={pitch}")
    return " ".join(words)


def _random_layer(rng: random.Random, most_rows: int = 1024) -> str:
    return f"{_length(rng, 1, most_rows)}x{_length(rng, 768, 4096) // 16 * 16}x{128 * rng.randint(6, 32)}"


def _random_quantized(bits: Sequence[int], rng: random.Random) -> str:
    return f"{_random_layer(rng, 8)} bits={rng.choice(bits)} group={rng.choice([32, 64, 128])}"


def _random_attention(rng: random.Random) -> str:
    length = _length(rng, 128, 2000)
    return f"1x{rng.randint(4, 12)}x{length}x{length}x{rng.choice([32, 64, 80, 96, 128])}"


def _random_training(rng: random.Random) -> str:
    sizes = f"1x{rng.randint(4, 12)}x{_length(rng, 128, 2000)}x{rng.choice([32, 64, 80, 96, 128])}"
    return f"{sizes} causal" if rng.random() < 0.5 else sizes


def _random_rows(rng: random.Random) -> str:
    length = _length(rng, 64, 8192)
    return (
        f"{rng.choice(['softmax', 'rms_norm', 'layer_norm'])} {_length(rng, 2**18, 2**22) // length}x{length}"
    )


def _random_convolution(rng: random.Random) -> str:
    """A layer of an image or a sound model, with enough work to dwarf the call."""
    while True:
        kind = rng.choices(["dense", "depthwise", "grouped"], [6, 3, 1])[0]
        channels, filters = (8 * _length(rng, 2, 96) for _ in range(2))
        if kind == "dense" and rng.random() < 0.1:
            channels = 3
        groups = {"dense": 1, "depthwise": channels, "grouped": rng.choice([2, 4, 8])}[kind]
        window = rng.choice([3, 3, 5, 7] if kind == "depthwise" else [1, 1, 3, 3, 3, 5, 7])
        filters = channels if kind == "depthwise" else filters
        side, stride, batch = _length(rng, 7, 224), rng.choice([1, 1, 2]), rng.choice([1, 1, 2, 4, 8])
        image = [_length(rng, 100, 4000)] if rng.random() < 0.15 else [side, side]
        inputs = batch * channels * math.prod(image)
        work = inputs * filters // groups * (window / stride) ** len(image)
        if (2**20 if kind == "depthwise" else 2**24) <= work <= 2**30 and inputs <= 2**22:
            break
    dilation = 2 if window > 1 and stride == 1 and rng.random() < 0.1 else 1
    options = {"filters": filters, "window": window, "stride": stride, "dilation": dilation, "groups": groups}
    words = ["x".join(map(str, [batch, channels, *image]))]
    words += [f"{key}={value}" for key, value in options.items() if value != 1]
    return " ".join([*words, "last"] if len(image) == 2 and rng.random() < 0.4 else words)


def _random_reduction(rng: random.Random) -> str:
    op, columns = rng.choice(["sum", "mean", "max", "min", "argmax"]), _length(rng, 8, 2**15)
    return f"{op} {_length(rng, 2**18, 2**22) // columns}x{columns} axis={rng.randint(0, 1)}"


def every_suite(seed: int | None, samples: int) -> dict[str, Suite]:
    chosen = random.SystemRandom().randrange(10**6) if seed is None else seed

    def fixed(make: Callable[[str], Case], goal: float | None, names: str) -> Suite:
        return Suite(make, names.split(", "), goal)

    def sweep(make: Callable[[str], Case], draw: Callable[[random.Random], str], *goals: float) -> Suite:
        rng = random.Random(chosen)
        return Suite(make, [draw(rng) for _ in range(samples)], *goals, seed=chosen)

    f32, dense = partial(cases.matmul, "float32"), partial(cases.attention, "dense")
    exact, rounded = partial(cases.quantized_matmul, "full"), partial(cases.quantized_matmul, "int8")
    layers = [f"{m}x{n}x{k}" for n, k in LAYERS.values() for m in ROWS]
    decode = [
        f"{m}x{shape}"
        for shape in ("4096x4096 bits=4 group=32", "896x4864 bits=4 group=128", "2048x2048 bits=8 group=128")
        for m in (1, 8)
    ]
    halves = "1024x1024x1024, 512x2048x1024 bt, 16x3072x768 bt, 1x4096x4096 bt"
    return {
        "layers": Suite(f32, [f"{each} bt" for each in layers], 1.0, 0.92),
        "layers-packed": Suite(cases.packed_matmul, layers, 1.0, 0.92),
        "matmul": fixed(
            f32,
            1.0,
            "256x256x256, 1024x1024x1024, 1040x1040x1040, 1001x999x1003, 1024x1024x1024 at, 768x3072x768 bt, "
            "96x2048x2048 bt, 16x1536x4096 bt, 1x4096x4096, 16x4096x1024, 4096x16x1024, 64x64x16384, "
            "2048x2048x64, 64x128x128x64",
        ),
        "matmul-bf16": fixed(partial(cases.matmul, "bfloat16"), 1.0, halves),
        "matmul-f16": fixed(partial(cases.matmul, "float16"), 2.0, halves.partition(", ")[2]),
        "quantized": Suite(exact, [name for name in decode if "bits=4" in name], 2.0),
        # No peer has a fast exact kernel for these, so only the share says much.
        "quantized-8-bits": Suite(exact, [name for name in decode if "bits=8" in name], None),
        "quantized-int8": Suite(rounded, decode, 1.0),
        "quantized-int8-plain": Suite(rounded, [f"{name} plain" for name in decode], None),
        "quantized-prefill": fixed(
            exact, None, "128x2048x2048 bits=4 group=32, 512x2048x2048 bits=8 group=128"
        ),
        "experts": fixed(
            cases.experts, 2.0, "64x256x128x128, 64x512x256x128, 64x128x256x256, 64x2048x128x256"
        ),
        "conv-resnet": Suite(cases.conv, RESNET_50, 0.9),
        "conv-mobilenet": Suite(cases.conv, MOBILENET_V2, 0.9),
        "attention-dense": fixed(
            dense, 1.1, "1x6x1800x1800x96, 1x8x1024x1024x128, 8x12x128x128x64, 1x32x1x4096x128"
        ),
        "attention-causal": fixed(
            partial(cases.attention, "causal"), 1.25, "1x6x1800x1800x96, 1x8x1024x1024x64"
        ),
        "attention-window": fixed(partial(cases.attention, "window"), 6.0, "1x6x1800x1800x96 window=200"),
        "attention-mask": fixed(partial(cases.attention, "mask"), None, "1x8x1024x1024x64"),
        "attention-packed": fixed(cases.packed_attention, None, "256x12x8x32, 128x12x32x32, 32x12x128x64"),
        "attention-training-window": fixed(
            cases.attention_training, 5.0, "1x8x2048x96 window=256, 2x4x2048x32 window=256"
        ),
        "reduce": fixed(
            cases.reduce,
            1.0,
            "sum 4096x4096 axis=1, sum 4096x4096 axis=0, max 3000x777 axis=1, max 50x300x200 axis=1, "
            "argmax 64x50257 axis=1, sum 262144x16 axis=1",
        ),
        "rows": fixed(
            cases.rows,
            1.0,
            "softmax 2048x768, softmax 32768x64, softmax 32x131072, rms_norm 512x4096, layer_norm 2048x768, "
            "layer_norm 512x4096",
        ),
        "sweep": sweep(f32, _random_product, 1.0, 0.92),
        "sweep-packed": sweep(cases.packed_matmul, _random_layer, 1.0, 0.92),
        "sweep-quantized": sweep(exact, partial(_random_quantized, [4]), 2.0),
        "sweep-quantized-int8": sweep(rounded, partial(_random_quantized, [4, 8]), 1.0),
        "sweep-conv": sweep(cases.conv, _random_convolution, 0.9),
        "sweep-attention": sweep(dense, _random_attention, 1.1),
        "sweep-attention-training": sweep(cases.attention_training, _random_training, 1.2),
        "sweep-reduce": sweep(cases.reduce, _random_reduction, 1.0),
        "sweep-rows": sweep(cases.rows, _random_rows, 1.0),
        "sweep-rows-backward": sweep(cases.rows_backward, _random_rows, 1.0),
    }
