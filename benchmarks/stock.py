"""What Transformers alone offers for the same work. `benchmarks/speed.py` times these.

As a script, it asks the donor one question: stock.py PHOTO QUESTION NEW_TOKENS DTYPE
"""

import sys
from typing import Any

import torch
import transformers
from PIL import Image

DONOR = "HuggingFaceTB/SmolVLM-500M-Instruct"


class ResNetBart(torch.nn.Module):
    """The paper's sizes: three stages of ResNet-50 feeding BART-base."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"layers": 6, "attention_heads": 12, "ffn_dim": 3072}
        both: Any = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
        self.bart: Any = transformers.BartForConditionalGeneration(transformers.BartConfig(d_model=768, **both))
        self.resnet = transformers.ResNetBackbone(
            transformers.ResNetConfig(depths=[3, 4, 6], hidden_sizes=[256, 512, 1024])
        )
        self.projection = torch.nn.Linear(1024, 768)

    def embed(self, input_ids: torch.Tensor, pixel_values: torch.Tensor) -> torch.Tensor:
        pixels = pixel_values.to(self.projection.weight.dtype, memory_format=torch.channels_last)
        features = self.resnet.eval()(pixels).feature_maps[-1]  # frozen statistics, as ours are
        return torch.cat([self.projection(features.flatten(2).mT), self.bart.model.shared(input_ids)], dim=1)

    def forward(self, input_ids: torch.Tensor, pixel_values: torch.Tensor, labels: torch.Tensor) -> Any:
        return {"loss": self.bart(inputs_embeds=self.embed(input_ids, pixel_values), labels=labels).loss}

    def generate(self, input_ids: torch.Tensor, pixel_values: torch.Tensor, **options: Any) -> torch.Tensor:
        return self.bart.generate(inputs_embeds=self.embed(input_ids, pixel_values), **options)


class Florence(torch.nn.Module):
    """Florence-2-base's architecture, which is its config's default but for the language model's sizes."""

    def __init__(self) -> None:
        super().__init__()
        text = ResNetBart().bart.config.to_dict() | {"vocab_size": 51328}
        config = transformers.Florence2Config(text_config=text, vision_config={"projection_dim": 768})
        self.model: Any = transformers.Florence2ForConditionalGeneration(config)

    def generate(self, input_ids: torch.Tensor, pixel_values: torch.Tensor, **options: Any) -> torch.Tensor:
        image = input_ids.new_full(
            (len(input_ids), 1 + (pixel_values.shape[-1] // 32) ** 2), self.model.config.image_token_id
        )
        return self.model.generate(
            torch.cat([image, input_ids], 1), pixel_values=pixel_values.to(self.model.dtype), **options
        )


class SmolVLM:
    """One tile, resized once: the stock processor would take it by way of 2,048 px."""

    def __init__(self, dtype: torch.dtype, device: str) -> None:
        self.model: Any = transformers.AutoModelForImageTextToText.from_pretrained(DONOR, dtype=dtype).to(device)
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(DONOR, padding_side="left")

    def __call__(self, photos: list[str], questions: list[str], new_tokens: int) -> list[str]:
        tiles = [Image.open(photo).convert("RGB").resize((512, 512), Image.Resampling.LANCZOS) for photo in photos]
        pixels = torch.stack([torch.frombuffer(bytearray(tile.tobytes()), dtype=torch.uint8) for tile in tiles])
        pixels = (pixels.view(-1, 1, 512, 512, 3).movedim(-1, 2) / 127.5 - 1).to(self.model.device, self.model.dtype)
        image = f"<fake_token_around_image><global-img>{'<image>' * 64}<fake_token_around_image>"
        prompts = [f"<|im_start|>User:{image}{text}\nExplain.<end_of_utterance>\nAssistant:" for text in questions]
        inputs = self.tokenizer(prompts, padding=True, add_special_tokens=False, return_tensors="pt").to(pixels.device)
        ids = self.model.generate(**inputs, pixel_values=pixels, min_new_tokens=new_tokens, max_new_tokens=new_tokens)
        return self.tokenizer.batch_decode(ids[:, -new_tokens:])


if __name__ == "__main__":
    photo, question, new_tokens, dtype = sys.argv[1:]
    device = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    print(SmolVLM(getattr(torch, dtype), device)([photo], [question], int(new_tokens)))
