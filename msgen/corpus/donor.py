"""What the untuned donor says: model-labelled explanations for real questions, and answers to open ones.

Training on them keeps the model able to talk about what no annotation covers. Scenes name their photos by whole paths.
"""

import itertools
import random
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm
from transformers import DynamicCache

from modeling_msgen.reasoner_msgen import MSGeNMemory
from processing_msgen import Piece, Region

from ..adapters import cast_parameters
from ..data.annotations import Scene
from ..data.english import be
from ..data.questions import Question, View
from ..smolvlm import from_smolvlm
from ..training.vision_cache import VisionCache
from .lexicon import PEOPLE
from .sentences import ground, mentions, nameable, restate

BRIEF = "\nGive a very brief answer."
SENTENCE = "\nAnswer in one short, complete sentence."
TOLD = ' The answer is "{}". Say that in a complete sentence.'
# The question, and the sentence that states its answer.
ON_SCENES = (
    ("What is the weather like?", "the weather is {}"),
    ("Is this indoors or outdoors?", "the scene is {}"),
    ("Which place is it?", "the place is the {}"),
    ("What time of day is it?", "the time of day is {}"),
    ("What season is it?", "the season is {}"),
)
ON_PEOPLE = (
    ("What is the {name} wearing?", "the {name} is wearing the {}"),
    ("What is the {name} holding?", "the {name} is holding the {}"),
    ("How does the {name} feel?", "the {name} looks {}"),
    ("What color is the {name}'s hair?", "the {name} has {} hair"),
    ("What color is the {name}'s shirt?", "the {name} is wearing a {} shirt"),
)
ON_THINGS = (
    ("What color {be} the {name}?", "the {name} {be} {}"),
    ("What {be} the {name} made of?", "the {name} {be} made of {}"),
    ("What is next to the {name}?", "the {name} {be} next to the {}"),
    ("What {be} the {name} used for?", "the {name} {be} used for {}"),
)
ON_WRITING = (
    ("What does the {name} say?", "the {name} says {}"),
    ("What is written on the {name}?", "the {name} says {}"),
)
WRITTEN_ON = ("sign", "stop sign", "bus", "truck", "train", "airplane", "plane", "book", "bottle")


class Prompt(NamedTuple):
    photo: str
    text: str
    start: str = ""  # what the reply is made to begin with


class Donor:
    """The donor's greedy replies on one tile, through the vision cache that training will read.

    They come from the untrained trunk, whose word logits are the donor's, so prompts on a photo share its prefix.
    """

    def __init__(self, name: str, cache_folder: str, dtype: torch.dtype, batch_size: int = 32) -> None:
        self.model, self.processor = from_smolvlm(name)
        cast_parameters(self.model.parameters(), dtype)
        self.cache = VisionCache(cache_folder, self.model, self.processor)
        self.batch_size = batch_size

    def reply(self, prompts: Sequence[Prompt], max_new_tokens: int) -> list[str]:
        """The first sentence of each reply, without its start. Empty if the limit cut that sentence short."""
        replies: dict[Prompt, str] = {}
        batches = list(itertools.batched(sorted(set(prompts)), self.batch_size, strict=False))
        for batch in tqdm(batches, desc="Asking the donor", disable=None):
            replies |= zip(batch, self._reply(batch, max_new_tokens), strict=True)
        return [replies[prompt] for prompt in prompts]

    @torch.no_grad()
    def _reply(self, prompts: Sequence[Prompt], max_new_tokens: int) -> list[str]:
        model, tokenizer = self.model, self.processor.tokenizer
        features = {}
        for photo in {prompt.photo for prompt in prompts}:
            self.cache.add(photo, model)
            features[photo] = self.cache[photo]
        texts = [f"{prompt.text}{tokenizer.eos_token}\nAssistant:{prompt.start}" for prompt in prompts]
        rows = [
            self.processor.template.frame.start + ids for ids in tokenizer(texts, add_special_tokens=False).input_ids
        ]
        inputs = tokenizer.pad({"input_ids": [row[:-1] for row in rows]}, padding_side="right", return_tensors="pt")
        encoded = model.encoder(**inputs, vision_features=torch.stack([features[prompt.photo] for prompt in prompts]))

        stops = torch.tensor([tokenizer.eos_token_id, *tokenizer.encode(".", add_special_tokens=False)])
        ids, cache = torch.tensor([row[-1:] for row in rows]), DynamicCache(config=model.config)
        while ids.shape[1] <= max_new_tokens and not torch.isin(ids[:, 1:], stops).any(1).all():
            states = model.decoder(model.encoder.embed(ids[:, -1:]), MSGeNMemory(encoded), None, cache)[0]
            ids = torch.cat([ids, model.lm_head(states).argmax(-1)], dim=1)
        ends = torch.isin(ids[:, 1:], stops).int().argmax(1)  # zero without a stop
        return [str(tokenizer.decode(row[:end])).strip() for row, end in zip(ids[:, 1:], ends, strict=True)]


def explain(donor: Donor, questions: Sequence[Question]) -> Iterator[Question]:
    """Real questions with the donor's sentence, where that agrees with the known answer.

    Asked for a subject, the donor seldom writes a sentence, so those questions are restated by rule.
    """
    drafted = []
    for question in questions:
        if (sentence := restate(question.text, question.answer)) is None:
            drafted.append(question)
        elif len(pieces := ground(sentence, nameable(question.scene))) > 1:
            yield question._replace(explanation=pieces)
    prompts = [_drafting(question) for question in drafted]
    for question, prompt, reply in zip(drafted, prompts, donor.reply(prompts, 24), strict=True):
        sentence = reply if prompt.start.endswith(",") else f"the {reply}"
        pieces = ground(sentence, nameable(question.scene))
        has_box = any(isinstance(piece, Region) for piece in pieces)
        is_denial = re.search(r"\b(no|not|neither|different)\b|n't", sentence) is not None
        if question.answer == "no":  # a denial, or a fact that the question did not offer
            agrees = is_denial or (has_box and not mentions(question.text, sentence.split()[-1]))
        elif question.answer == "yes":
            agrees = has_box and not is_denial
        else:
            agrees = has_box and mentions(sentence, question.answer)
        has_verb = re.search(r"\w \w.* (are|have|do|\w+s)\b|^there ", sentence) is not None
        if agrees and has_verb and len(sentence.split()) >= 4 and "answer" not in sentence.lower():
            yield question._replace(explanation=pieces)


def _drafting(question: Question) -> Prompt:
    """Told the answer, the donor also words what it would have got wrong. It words existence better untold."""
    photo, verdict = question.scene.file_name, {"yes": " Yes,", "no": " No,"}.get(question.answer)
    if verdict and re.search(r"\b(there|see)\b", question.text):
        return Prompt(photo, question.text + SENTENCE, verdict)
    return Prompt(photo, question.text + TOLD.format(question.answer), f"{verdict} the" if verdict else " The")


def open_questions(donor: Donor, scenes: Sequence[Scene], rng: random.Random) -> Iterator[Question]:
    """One question on each scene that no annotation answers, with the donor's brief answer."""
    asked = []
    for scene in scenes:
        names = [thing.name for thing in View(scene, 0.03).unique]
        name = next((name for name in names if name in WRITTEN_ON), rng.choice(names) if names else "")
        group: Any = ON_WRITING if name in WRITTEN_ON else ON_PEOPLE if name in PEOPLE else ON_THINGS
        text, sentence = rng.choice(group if name and rng.random() < 0.8 else ON_SCENES)
        words = {"name": name, "be": be(name or "it")}
        asked.append((scene, text.format(**words), sentence.format("{}", **words)))
    replies = donor.reply([Prompt(scene.file_name, text + BRIEF) for scene, text, _ in asked], 8)
    for (scene, text, sentence), reply in zip(asked, replies, strict=True):
        answer = re.sub(r"^(an?|the|in|it is|it's) ", "", reply.lower())
        if (
            re.fullmatch(r"[\w -]+", answer)
            and len(answer.split()) <= 2
            and answer not in ("nothing", "none", "yes", "no")
        ):
            explanation: list[Piece] = ground(sentence.format(answer), nameable(scene))
            yield Question(scene, "open", text, answer, explanation)
