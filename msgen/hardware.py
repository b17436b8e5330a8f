"""What the machine runs fastest."""

import torch


def fastest_dtype(use_cpu: bool) -> torch.dtype:
    """bf16 where the processor multiplies it natively. Elsewhere it is several times slower than fp32."""
    if not use_cpu and torch.cuda.is_available():
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if is_native else torch.float32


def named_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f"{name!r} is not a precision such as float32 or bfloat16")
    return dtype
