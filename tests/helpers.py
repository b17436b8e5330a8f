"""Tiny real models and inputs for the tests."""

import functools
import json
import tempfile

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

import msgen

TINY = {
    "image_size": 32,
    "vision_config": {"layer_type": "basic", "embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "max_position_embeddings": 160,
    "dropout": 0.0,
}
TWO_STAGES = {**TINY["vision_config"], "out_indices": [1, 2]}
VARIANTS = {
    "default": {},
    "paper": {"recipe": "paper"},
    "alpha": {"order": "alpha"},
    "no_labels": {"use_box_labels": False},
    "no_pointer": {"use_pointer": False},
    "alpha_no_labels_no_pointer": {"order": "alpha", "use_box_labels": False, "use_pointer": False},
    "direct": {"direct_task": True},
    "alpha_direct": {"order": "alpha", "direct_task": True},
    "two_stages": {"vision_config": TWO_STAGES},
    "proposals": {"use_box_prior": False, "use_box_proposals": True},
    "vlm": {"vlm": True},
    "vlm_tiles_alpha_no_labels": {"vlm": True, "image_size": 64, "order": "alpha", "use_box_labels": False},
    "vlm_paper_no_pointer": {"vlm": True, "recipe": "paper", "use_pointer": False},
}
QUESTIONS = ["What is next to the cup?", "Is there a dog?", "What colour is the large thing on the left of the wall?"]
ANSWERS = ["spoon", "no", "dark red"]
EXPLANATIONS = [
    "the [spoon](32, 6, 42, 32) is next to the [tea cup](17, 1, 41, 30)",
    "there is no dog",
    "the [pipe](0, 10, 64, 64) is dark red",
]
SIZES = [(40, 60), (90, 30), (64, 64)]


def make_photos(seed=0):
    rng = np.random.default_rng(seed)
    return [Image.fromarray(rng.integers(0, 256, (5, 5, 3), dtype=np.uint8)).resize(size[::-1]) for size in SIZES]


def make_tokenizer():
    return msgen.train_tokenizer(" " + text for text in QUESTIONS + ANSWERS + ["the spoon is tea cup there pipe"])


@functools.cache
def _donor(model_type, seed):
    folder = tempfile.TemporaryDirectory()
    corpus = [" " + text for text in [*QUESTIONS, *ANSWERS, "the spoon is tea cup there pipe Because Answer"]]
    tokenizer = msgen.train_tokenizer([*corpus, "User Assistant Explain Give a very brief answer"])
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles], True)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model(
        model_type,
        vision_config={**shape, "hidden_size": 24, "image_size": 32, "patch_size": 4},
        text_config={**shape, "num_key_value_heads": 2, "vocab_size": len(tokenizer), "initializer_range": 0.2},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        scale_factor=4,
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        AutoModelForImageTextToText.from_config(config).save_pretrained(folder.name)
    tokenizer.save_pretrained(folder.name)
    return folder


def make_donor(model_type="idefics3", seed=0):
    """The folder of a tiny SmolVLM with random weights: 32 px tiles of 8 x 8 patches and four tokens."""
    return _donor(model_type, seed).name


def make_model(seed=0, lively=True, vlm=False, **settings):
    """`lively` moves every weight off its start, so that none is zero, and makes boxes and endings likely."""
    torch.manual_seed(seed)
    if vlm:
        model, processor = msgen.from_smolvlm(make_donor(), **{"neck_dim": 16, "dropout": 0.0, **settings})
    else:
        model, processor = msgen.from_scratch(make_tokenizer(), **{**TINY, "freeze_batch_norm": True, **settings})
    if lively:
        with torch.no_grad():
            for name, value in model.named_parameters():
                value += torch.randn_like(value) * (0.02 if "backbone" in name or "convolutions" in name else 0.15)
            model.marker_head.bias += 2.5
            if model.proposer is not None:  # on a wide peak, rounding would choose between neighbouring bins
                model.proposer.readout.bias[5:] -= 8
                model.proposer.readout.weight *= 0.2
            if not vlm:
                model.lm_head.bias[model.config.eos_token_id] += 1.5
    return model.eval(), processor


def make_batch(processor, rows=slice(None), labels=True):
    targets = {"answer": ANSWERS[rows], "explanation": EXPLANATIONS[rows]} if labels else {}
    return processor(images=make_photos()[rows], text=QUESTIONS[rows], **targets, return_tensors="pt")


def write_examples(folder, name="records.jsonl", seed=0):
    """The three examples as a JSON Lines file beside their photos."""
    lines = []
    for index, photo in enumerate(make_photos(seed)):
        photo.save(folder / f"{seed}-{index}.png")
        fields = {"question": QUESTIONS[index], "answer": ANSWERS[index], "explanation": EXPLANATIONS[index]}
        lines.append(json.dumps({"id": f"00{index}", "image": f"{seed}-{index}.png", **fields}) + "\n")
    (folder / name).write_text("".join(lines))
    return folder / name


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
