"""What each trunk expects around a question."""

from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

DIRECT_PROMPT = "Answer briefly"


class Frame(NamedTuple):
    """Token ids. Both endings hold an end token, which users' text cannot, so a question cannot imitate them."""

    start: list[int]
    ending: list[int]
    direct_ending: list[int]
    decoder_start: int
    before_question: str
    before_output: str


def plain_frame(tokenizer: PreTrainedTokenizerBase) -> Frame:
    """For the paper's trunk."""
    end = tokenizer.eos_token_id
    direct = [end, *tokenizer.encode(DIRECT_PROMPT, add_special_tokens=False), end]
    return Frame([tokenizer.bos_token_id], [end], direct, end, " ", "")


def chat_frame(tokenizer: PreTrainedTokenizerBase, tiles_per_side: int, image_seq_len: int) -> Frame:
    """SmolVLM's chat format. The colon that opens its reply is the decoder's start token."""

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    border, image = "<fake_token_around_image>", "<image>" * image_seq_len
    numbers = range(1, tiles_per_side + 1)
    rows = ("".join(f"{border}<row_{row}_col_{column}>{image}" for column in numbers) + "\n" for row in numbers)
    tiles = "".join(rows) + "\n" if tiles_per_side > 1 else ""
    start = encode(f"{tokenizer.bos_token}User:{tiles}{border}<global-img>{image}{border}")
    (*ending, colon), (*direct, _) = (
        encode(f"\n{request}{tokenizer.eos_token}\nAssistant:") for request in ("Explain.", "Give a very brief answer.")
    )
    return Frame(start, ending, direct, colon, "", " ")
