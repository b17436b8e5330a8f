"""What the machine runs fastest."""

import torch


def fastest_dtype(use_cpu: bool) -> torch.dtype:
    """bf16 where the processor multiplies it natively. Elsewhere it is slower than fp32."""
    if not use_cpu and torch.cuda.is_available():
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has = torch.cpu.get_capabilities()
        # Intel's AVX-512 has the instruction, but runs large products at half the speed of fp32.
        is_native = (
            has.get("amx_bf16") or has.get("bf16") or (has.get("avx512_bf16") and "Intel" not in has["cpu_name"])
        )
    return torch.bfloat16 if is_native else torch.float32


def named_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f"{name!r} is not a precision such as float32 or bfloat16")
    return dtype
