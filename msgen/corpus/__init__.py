"""The default model's training data, made from COCO and GQA. `examples/prepare_default.py` writes it."""
