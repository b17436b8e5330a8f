"""Linear layers in int8, on PyTorch's oneDNN kernels, without calibration data.

A few channels of a Transformer's activations are far larger than the rest, and would take the whole range of a byte.
So inputs and weights are both turned by a Hadamard matrix, which spreads them out and leaves their product as it was.
Each row has its own scale, so a result does not depend on the rest of its batch.
"""

import functools
import platform
from collections.abc import Callable, Sequence

import torch
from torch import nn

BLOCK = 64
# Without VNNI, two products are summed in 16 bits, which 255 x 63 x 2 just fits. All machines use this, to agree.
WEIGHT_PEAK = 63
INPUT_PEAK, INPUT_ZERO = 127, 128
MIN_WEIGHTS = 2**18  # in a smaller layer, the conversions cost more than the product saves

PIECE = 2**18

type Product = Callable[[torch.Tensor], torch.Tensor]  # uint8 (rows, inputs) -> fp32 (rows, outputs)
type Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Product]  # from int8 weights, scales and a bias


def has_int8() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()


def fits_int8(layers: Sequence[nn.Module]) -> bool:
    """For layers that read the same input."""
    linear = [layer for layer in layers if type(layer) is nn.Linear and layer.in_features % BLOCK == 0]
    return 0 < len(linear) == len(layers) and sum(layer.weight.numel() for layer in linear) >= MIN_WEIGHTS


def as_matmul(weights: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor) -> Product:
    packed, zeros = torch.ops.onednn.qlinear_prepack(weights, None), torch.zeros(len(weights), dtype=torch.long)
    run = torch.ops.onednn.qlinear_pointwise.default
    return lambda rows: run(rows, 1.0, 0, packed, scales, zeros, bias, 1.0, 0, torch.float32, "none", [], "")


def as_convolution(weights: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor) -> Product:
    """The same product. With AVX2 alone, oneDNN keeps packed weights for convolutions only."""
    shape = ([1, 1], [0, 0], [1, 1], 1)  # stride, padding, dilation, groups
    packed = torch.ops.onednn.qconv_prepack(weights[..., None, None], scales, 1.0, 0, *shape, None)
    run, zeros = torch.ops.onednn.qconv_pointwise.default, torch.zeros(len(weights), dtype=torch.long)

    def product(rows: torch.Tensor) -> torch.Tensor:
        image = rows.view(1, 1, *rows.shape).permute(0, 3, 1, 2)  # channels last, a pixel for each row
        output = run(image, 1.0, 0, packed, scales, zeros, bias, *shape, 1.0, 0, torch.float32, "none", [], "")
        return output.permute(0, 2, 3, 1)[0, 0]

    return product


def fastest_kernel() -> Kernel:
    """Their sums are exact, so the choice changes only the speed. With AVX-512, the convolution can crawl."""
    has = torch.cpu.get_capabilities()
    return as_matmul if has.get("avx512_f") or has.get("avx_vnni") else as_convolution


@functools.cache
def _hadamard() -> torch.Tensor:
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    return functools.reduce(torch.kron, [pair] * (BLOCK.bit_length() - 1)) / BLOCK**0.5


def _turned(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """(..., width) -> (rows, width), and each row's largest size, (rows, 1)."""
    turned = torch.mm(rows.reshape(-1, BLOCK).float(), _hadamard()).view(-1, rows.shape[-1])
    return turned, turned.abs().amax(1, keepdim=True).clamp_min_(1e-30)


def _pieces(rows: torch.Tensor) -> Sequence[torch.Tensor]:
    """Small enough for their temporaries to stay in the processor's cache, and to need no fresh pages."""
    return (rows,) if rows.numel() <= PIECE else rows.flatten(0, -2).split(1 + PIECE // rows.shape[-1])


class Int8Linear(nn.Module):
    """One product for all of `layers`, which read the same input. Their outputs stand side by side."""

    def __init__(self, layers: Sequence[nn.Linear], kernel: Kernel | None = None) -> None:
        super().__init__()
        weights, scales, sums = (torch.cat(parts) for parts in zip(*map(self._quantised, layers), strict=True))
        self.product = (kernel or fastest_kernel())(weights, scales, -INPUT_ZERO * scales * sums)
        self.rounding = torch.tensor(INPUT_ZERO + 0.5)  # the cast rounds down
        biases = [torch.zeros(layer.out_features) if layer.bias is None else layer.bias.float() for layer in layers]
        self.shift = torch.cat(biases).detach() if any(layer.bias is not None for layer in layers) else None

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        parts = [
            (torch.addcdiv(self.rounding, turned, peaks, value=INPUT_PEAK, out=turned).byte(), peaks)
            for turned, peaks in map(_turned, _pieces(inputs))
        ]
        rows, peaks = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        outputs = self.product(rows)
        outputs = outputs.mul_(peaks) if self.shift is None else torch.addcmul(self.shift, outputs, peaks, out=outputs)
        return outputs.view(*inputs.shape[:-1], -1)

    @staticmethod
    def _quantised(layer: nn.Linear) -> tuple[torch.Tensor, ...]:
        parts = []
        for turned, peaks in map(_turned, _pieces(layer.weight.detach())):
            whole = turned.mul_(WEIGHT_PEAK / peaks).round_()
            parts.append((whole.char(), peaks[:, 0] / (WEIGHT_PEAK * INPUT_PEAK), whole.sum(1)))
        return tuple(torch.cat(part) for part in zip(*parts, strict=True))


class Int8Share(nn.Module):
    """Stands in for one layer of an `Int8Linear`. The first to be given an input computes it for all of them."""

    def __init__(self, whole: Int8Linear, widths: list[int], index: int, waiting: dict[int, tuple[torch.Tensor, ...]]):
        super().__init__()
        self.whole, self.widths, self.index, self.waiting = whole, widths, index, waiting

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.waiting.get(self.index, [None])[0] is not inputs:
            outputs = self.whole.forward(inputs).split(self.widths, -1)
            self.waiting.update({index: (inputs, output) for index, output in enumerate(outputs)})
        return self.waiting.pop(self.index)[1]


def to_int8(layers: Sequence[nn.Linear]) -> list[nn.Module]:
    """A replacement for each of `layers`, which read the same input."""
    whole, widths = Int8Linear(layers), [layer.out_features for layer in layers]
    waiting: dict[int, tuple[torch.Tensor, ...]] = {}
    return [whole] if len(layers) == 1 else [Int8Share(whole, widths, index, waiting) for index in range(len(layers))]
