"""The default model's training data, on a scene whose facts are written out by hand."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import make_donor, read_lines, write_examples
from PIL import Image
from torch.testing import assert_close
from transformers import AutoModelForImageTextToText, AutoTokenizer

from msgen.corpus.boxes import box_questions
from msgen.corpus.detector import DETECTOR, Detector, detect_things, name_shares
from msgen.corpus.donor import Donor, Prompt, explain, open_questions
from msgen.corpus.sentences import caption_questions, ground, nameable, restate, with_caption_names
from msgen.corpus.varied import Asker, Vocabulary
from msgen.data.annotations import Scene, Thing
from msgen.data.questions import Question
from processing_msgen import Region, format_notation

MAN, HORSE, CUPS = (0, 10, 30, 90), (60, 10, 100, 90), [(5, 80, 15, 90), (80, 80, 95, 95)]


def make_scene(name="man"):
    things = {
        "1": Thing(name, MAN, relations=[("feeding", "2")]),
        "2": Thing("horse", HORSE, ["brown"]),
        "3": Thing("cup", CUPS[0], ["red"]),
        "4": Thing("cup", CUPS[1], ["blue"]),
    }
    return Scene("1", "1.jpg", 100, 100, things, frozenset([name, "horse", "cup", "dog", "cat"]))


def ask(kind):
    other = {"1": Thing("girl", MAN, relations=[("feeding", "2")]), "2": Thing("dog", HORSE), "3": Thing("cat", MAN)}
    vocabulary = Vocabulary([make_scene(), Scene("2", "2.jpg", 100, 100, other)])
    questions = [q for seed in range(20) for q in Asker(make_scene(), vocabulary, random.Random(seed)).ask(kind, 99)]
    assert questions
    return [(q.text.lower(), q.answer, [p for p in q.explanation if isinstance(p, Region)]) for q in questions]


def test_existence_is_answered_as_the_scene_has_it():
    questions = ask("whether")
    for text, answer, regions in questions:
        present = [not name.startswith(("dog", "cat")) for name in re.findall(r"\b(m[ae]n|horse|cup|dog|cat)", text)]
        assert answer == ("yes" if (all if "both" in text else any)(present) else "no"), text
        assert bool(regions) == (answer == "yes")
    assert 0.5 < sum(answer == "yes" for _, answer, _ in questions) / len(questions) < 0.6


@pytest.mark.parametrize("kind", ["side", "pair"])
def test_sides_are_answered_as_the_scene_has_them(kind):
    for text, answer, _ in ask(kind):
        side = {"man": "left", "horse": "right"}[re.search("man|horse", text)[0]]
        assert answer == (side if " or " in text or "which" in text else "yes" if side in text else "no"), text


def test_attributes_belong_to_the_thing_that_the_question_picks_out():
    for text, answer, ((_, box),) in ask("attribute"):
        colour, wanted = (
            ("brown", HORSE) if "horse" in text else ("red", CUPS[0]) if "left" in text else ("blue", CUPS[1])
        )
        is_open = text.startswith("wh") or " or " in text
        assert (answer, box) == (colour if is_open else "yes" if colour in text else "no", wanted), text


def test_the_other_kinds_on_worked_cases():
    assert {answer for _, answer, _ in ask("category")} == {"horse"}
    assert {(text, answer) for text, answer, _ in ask("relation")} >= {
        ("who is feeding the horse?", "man"),
        ("what is the man feeding?", "horse"),
        ("is the man feeding a horse?", "yes"),
        ("is the man feeding a dog?", "no"),
    }
    counted = {(answer, tuple(box for _, box in regions)) for text, answer, regions in ask("count") if "cups" in text}
    assert counted == {("2", (CUPS[1], CUPS[0]))}
    assert all(str(regions[0].box) in text for text, _, regions in ask("pointed"))
    assert {(q.answer, len(q.explanation)) for q in box_questions(make_scene(), random.Random(0))} >= {("man", 2)}


def test_nouns_get_boxes_only_where_they_are_unambiguous():
    pieces = ground("a man with a cup by a horseman and a horse, the man's horse", nameable(make_scene("person")))
    assert format_notation(pieces) == f"a [man]{MAN} with a cup by a horseman and a [horse]{HORSE}, the man's horse"
    for text in ("there is no horse", "it is not a horse", "a horse trailer", "it is made of horse"):
        assert ground(text, nameable(make_scene())) == [text]


def test_a_scene_graph_denies_neither_people_nor_a_synonym():
    things = [{"1": Thing(name, MAN)} for name in ("bicycle", "bike", "people", "men", "dog")]
    scenes = [Scene("1", "1.jpg", 100, 100, group) for group in things]
    questions = [
        q for seed in range(20) for q in Asker(scenes[0], Vocabulary(scenes), random.Random(seed)).ask("whether", 9)
    ]
    assert {q.explanation[0] for q in questions if q.answer == "no"} == {"there is no dog"}


def test_a_person_in_the_background_does_not_become_the_person():
    scene = make_scene("person")
    scene.things["5"] = Thing("person", (50, 0, 55, 9))
    assert "person" not in {thing.name for thing in with_caption_names(scene, ["a man", "the man"]).things.values()}


def test_captions_give_names_and_questions():
    scene, captions = make_scene("person"), ["A young woman feeding a brown horse.", "The woman smiles"]
    assert with_caption_names(scene, captions).things["1"].name == "woman"
    assert with_caption_names(scene, [*captions, "Two women"]).things["1"].name == "person"
    assert {question.text: question.answer for question in caption_questions(scene, captions)} == {
        "What is the woman doing?": "feeding",
        "Who is feeding a brown horse?": "woman",
        "What is the woman feeding?": "horse",
    }


@pytest.mark.parametrize(
    ("question", "answer", "sentence"),
    [
        ("Who is wearing a cap?", "men", "the men are wearing a cap"),
        ("Which kind of fruit is on the table?", "apple", "the apple is on the table"),
        ("What's covered in snow?", "hill", "the hill is covered in snow"),
        ("Who rides the horse?", "girl", "the girl rides the horse"),
        ("What is the man sitting on?", "bench", None),
        ("What color is the bed in the corner?", "red", None),
        ("Who is sitting, the man or the boy?", "boy", None),
        ("Who does the dog follow?", "boy", None),
    ],
)
def test_only_a_question_that_asks_for_its_subject_is_restated(question, answer, sentence):
    assert restate(question, answer) == sentence


class Replies(list):
    def reply(self, prompts, max_new_tokens):
        return self


def test_the_donors_sentence_is_kept_only_where_it_agrees_with_the_answer():
    scene = make_scene()
    cases = [
        ("brown", "horse is brown"),
        ("brown", "horse is black"),
        ("brown", "horse in brown"),
        ("yes", "man is not here"),
        ("no", "horse is red"),
        ("no", "horse is brown"),
    ]
    questions = [Question(scene, "real", "Is the horse red?", answer, []) for answer, _ in cases]
    kept = explain(Replies(reply for _, reply in cases), questions)
    assert [format_notation(question.explanation) for question in kept] == [f"the [horse]{HORSE} is brown"] * 2
    kept = open_questions(Replies(["The Sun", "", "it is hard to say"]), [scene] * 3, random.Random(0))
    assert [question.answer for question in kept] == ["sun"]


def test_the_donors_replies_are_the_stock_models(tmp_path):
    write_examples(tmp_path)
    texts = [(2, "What is next to the cup?", ""), (0, "Is there a dog?", " The"), (2, "What?", ""), (1, "Is it?", "")]
    prompts = [Prompt(str(tmp_path / f"0-{index}.png"), text, start) for index, text, start in texts]
    donor, stock = (
        Donor(make_donor(), tmp_path, torch.float32, 3),
        AutoModelForImageTextToText.from_pretrained(make_donor()),
    )
    tokenizer, expected = donor.processor.tokenizer, []
    stops = [tokenizer.eos_token_id, *tokenizer.encode(".", add_special_tokens=False)]
    for photo, text, start in prompts:
        chat = f"{tokenizer.decode(donor.processor.template.frame.start)}{text}<end_of_utterance>\nAssistant:{start}"
        ids = tokenizer(chat, add_special_tokens=False, return_tensors="pt").input_ids
        pixels = donor.processor(photo, "?", return_tensors="pt").pixel_values[:, None]
        row = stock.generate(ids, pixel_values=pixels, max_new_tokens=150, eos_token_id=stops)[0, ids.shape[1] :]
        expected.append(tokenizer.decode(row[:-1]).strip() if row[-1] in stops else "")
    assert any(expected)
    assert donor.reply(prompts, 150) == expected


def test_a_detected_name_goes_to_its_best_photos_and_to_those_whose_captions_use_it():
    graphs = [Scene("", "", 9, 9, {"1": Thing(name, MAN)}) for name in ("sky", "sky", "hat", "dog")]
    shares = name_shares(graphs, ["A kite in the sky.", "The kite is red.", "A lamp."], known={"dog"})
    assert shares == {"hat": 0.25, "kite": 0, "sky": 0.5}
    scores = torch.tensor([[0.9, 0.9, 0.03], [0.8, 0.1, 0.05], [0.1, 0.01, 0.04], [0.1, 0.9, 0.01]])
    scenes = [Scene(str(index), "", 200, 100, {"1": Thing("dog", MAN)}, frozenset(["dog"])) for index in range(4)]
    found = [(row, torch.tensor([[0.1, 0.2, 0.5, 1.1]] * 3)) for row in scores]
    labelled = list(detect_things(scenes, found, shares, {"1": ["A red kite."], "2": ["A kite."]}))
    assert [[thing.name for thing in s.things.values()] for s in labelled] == [["hat"], ["kite", "sky"], ["sky"], []]
    assert labelled[0].things["0"].box == (20, 20, 100, 100)
    assert not any(scene.exhaustive for scene in labelled)


def test_the_detector_agrees_with_the_stock_forward():
    photo, names = str(Path(__file__).parents[1] / "examples/photos/coffee.jpg"), ["coffee cup", "spoon"]
    detector = Detector(DETECTOR, names, torch.float32)
    scores, boxes = detector(photo)
    stock = detector.model(
        **AutoTokenizer.from_pretrained(DETECTOR)(names, padding=True, return_tensors="pt"),
        **detector.image_processor([Image.open(photo)], return_tensors="pt"),
    )
    logits, best = stock.logits[0].max(0)
    centres, sizes = stock.pred_boxes[0, best].chunk(2, dim=1)
    assert_close((scores, boxes), (logits.sigmoid(), torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1)))


def test_the_script_leaves_the_validation_photos_out(real_data, tmp_path):
    graphs = dict(list(json.loads((real_data / "gqa/val_sceneGraphs.json").read_text()).items())[::15])
    assert any(key[-1] in "01" for key in graphs)
    (tmp_path / "graphs.json").write_text(json.dumps(graphs))
    (tmp_path / "images").symlink_to(real_data / "gqa/images")
    flags = {
        "coco": real_data / "coco/annotations/instances_val2017.json",
        "scene_graphs": tmp_path / "graphs.json",
        "questions": real_data / "gqa/val_questions.json",
        "output": tmp_path / "data",
        "max_photos": 20,
        "detected_share": 0.2,
        "donor": make_donor(),
        "vision_cache_dir": tmp_path / "cache",
    }
    script = Path(__file__).parents[1] / "examples/prepare_default.py"
    subprocess.run([sys.executable, script, *(f"--{name}={value}" for name, value in flags.items())], check=True)
    for name in ("train", "pointer"):
        photos = {record["image"] for record in read_lines(tmp_path / f"data/{name}.jsonl")}
        assert len(photos) > 20
        assert not any(re.search(r"0\.jpg|gqa/.*1\.jpg", photo) for photo in photos)
