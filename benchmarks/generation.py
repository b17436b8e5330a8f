"""Time `generate` at the paper's size beside stock Transformers: the same ResNet feeding BART.

Both have random weights, read 384 px and write 32 tokens, encoding included. Boxes are switched off, so that every
free step of ours pays for the word head, as the baseline's do.
"""

import argparse
import statistics
import time
from typing import Any

import torch
from transformers import BartConfig, BartForConditionalGeneration, ResNetBackbone

from modeling_msgen import MSGeNConfig, MSGeNForExplainedVQA

CASES = {"greedy": (1, 1), "5 beams": (1, 5), "batch 8, 5 beams": (8, 5)}
NEW_TOKENS = 32


class Stock(torch.nn.Module):
    def __init__(self, config: MSGeNConfig) -> None:
        super().__init__()
        sizes = {name: value for name, value in config.to_dict().items() if name.startswith(("encoder_", "decoder_"))}
        self.bart: Any = BartForConditionalGeneration(BartConfig(d_model=config.d_model, **sizes))
        self.resnet = ResNetBackbone(config.vision_config)
        self.projection = torch.nn.Linear(self.resnet.channels[-1], config.d_model)

    def generate(self, input_ids: torch.Tensor, pixel_values: torch.Tensor, **options: Any) -> torch.Tensor:
        features = self.resnet(pixel_values.contiguous(memory_format=torch.channels_last)).feature_maps[-1]
        embeds = torch.cat([self.projection(features.flatten(2).mT), self.bart.model.shared(input_ids)], dim=1)
        return self.bart.generate(inputs_embeds=embeds, **options)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    torch.manual_seed(0)
    dtype = getattr(torch, args.dtype)
    ours: Any = MSGeNForExplainedVQA(MSGeNConfig())
    ours.marker_head.bias.fill_(-100)
    models: list[Any] = [model.to(dtype).eval() for model in (Stock(MSGeNConfig()), ours)]
    for name, (batch, beams) in CASES.items():
        inputs = {"input_ids": torch.randint(10, 9999, (batch, 12)), "pixel_values": torch.randn(batch, 3, 384, 384)}
        inputs["pixel_values"] = inputs["pixel_values"].to(dtype)
        times: list[list[float]] = [[], []]
        for _ in range(1 + args.repeats):  # the first round warms up
            for model, taken in zip(models, times, strict=True):
                start = time.perf_counter()
                ids = model.generate(**inputs, num_beams=beams, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
                taken.append(time.perf_counter() - start)
                if ids.shape[1] != 1 + NEW_TOKENS:
                    raise RuntimeError(f"{type(model).__name__} wrote {ids.shape[1] - 1} tokens")
        ratios = sorted(slow / fast for slow, fast in zip(*(taken[1:] for taken in times), strict=True))
        stock_ms, our_ms = (1000 * statistics.median(taken[1:]) for taken in times)
        print(
            f"{name:<17} stock {stock_ms:6.0f} ms   MSGeN {our_ms:5.0f} ms   "
            f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


if __name__ == "__main__":
    main()
