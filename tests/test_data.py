import json
from collections import Counter

import numpy as np
import pytest
from helpers import read_lines
from PIL import Image

from msgen.data.annotations import read_scenes
from msgen.data.english import article, plural
from msgen.data.prepare import SPLITS, Split, prepare_annotations, prepare_shapes
from msgen.data.questions import build_questions
from msgen.data.records import read_records, references
from msgen.data.shapes import COLOURS
from msgen.metrics import box_iou, is_correct, matched_iou
from msgen_cli import main
from processing_msgen import find_regions, format_notation

RECORD = {"id": "007", "image": "a.png", "question": "Où?", "answer": "None"}


def write_coco(folder, photos):
    """`photos` lists each photo's (name, xywh, iscrowd). All are 100 x 80."""
    names = ["dog", "cat", "unlabelled"]
    data = {"categories": [{"id": i, "name": name} for i, name in enumerate(names)], "images": [], "annotations": []}
    for index, things in enumerate(photos):
        Image.new("RGB", (100, 80)).save(folder / f"{index}.jpg")
        data["images"].append({"id": index, "file_name": f"{index}.jpg", "width": 100, "height": 80})
        for name, box, crowd in things:
            entry = {"image_id": index, "category_id": names.index(name), "bbox": box, "iscrowd": crowd}
            data["annotations"].append(entry)
    (folder / "instances.json").write_text(json.dumps(data))
    return folder / "instances.json"


def asked(path, **options):
    """Every question that some seed builds."""
    scenes = read_scenes(path)
    return {
        (q.scene.id, q.text, q.answer, format_notation(q.explanation))
        for seed in range(200)
        for q in build_questions(scenes, seed, **options)
    }


def test_questions_from_coco_on_a_worked_case(tmp_path):
    photos = [
        [("dog", [-3, 30, 23, 20], 0), ("cat", [40, 60, 20, 20], 0)],
        [("dog", [50, 0, 30, 30], 0), ("dog", [10, 0, 10, 10], 0)],
        [("cat", [0, 0, 50, 50], 1), ("cat", [60, 0, 9, 9], 0)],  # a crowd: no count, and no "the cat"
        [("dog", [0, 0, 50, 50], 1)],  # only a crowd: neither absent nor citable
    ]
    dog, cat = "[dog](0, 30, 20, 50)", "[cat](40, 60, 60, 80)"
    assert asked(write_coco(tmp_path, photos)) == {
        ("0", "Where is the dog?", "left", f"the {dog} is on the left"),
        ("0", "Where is the cat?", "bottom", f"the {cat} is at the bottom"),
        ("0", "Is there a dog?", "yes", f"there is a {dog}"),
        ("0", "Is there a cat?", "yes", f"there is a {cat}"),
        ("0", "How many dogs are there?", "1", f"there is a {dog}"),
        ("0", "How many cats are there?", "1", f"there is a {cat}"),
        ("0", "Is the dog to the left or to the right of the cat?", "left", f"the {dog} is to the left of the {cat}"),
        ("0", "Is the cat to the left or to the right of the dog?", "right", f"the {cat} is to the right of the {dog}"),
        ("1", "Is there a dog?", "yes", "there is a [dog](50, 0, 80, 30)"),
        ("1", "Is there a cat?", "no", "there is no cat"),
        ("1", "How many dogs are there?", "2", "there is a [dog](10, 0, 20, 10) and a [dog](50, 0, 80, 30)"),
        ("1", "How many cats are there?", "0", "there is no cat"),
        ("2", "Is there a cat?", "yes", "there is a [cat](60, 0, 69, 9)"),
        ("2", "Is there a dog?", "no", "there is no dog"),
        ("2", "How many dogs are there?", "0", "there is no dog"),
        ("3", "Is there a cat?", "no", "there is no cat"),
        ("3", "How many cats are there?", "0", "there is no cat"),
    }


def test_a_box_too_small_to_cite_still_counts_as_present(tmp_path):
    path = write_coco(tmp_path, [[("dog", [0, 0, 50, 50], 0), ("dog", [60, 0, 2, 2], 0)], [("dog", [0, 0, 2, 2], 0)]])
    assert asked(path, min_area=0.01) == set()


def test_questions_from_a_scene_graph_on_a_worked_case(tmp_path):
    def thing(name, x, attributes=(), relations=()):
        links = [{"name": predicate, "object": key} for predicate, key in relations]
        return {"name": name, "x": x, "y": 30, "w": 30, "h": 20, "attributes": attributes, "relations": links}

    objects = {
        "1": thing("man", 0, ["tall"], [("wearing", "2"), ("near", "3"), ("near", "4"), ("to the left of", "3")]),
        "2": thing("pants", 5, ["blue", "leather"]),
        "3": thing("tree", 70, ["green"]),
        "4": thing("trees", 70, ["green"]),
    }
    (path := tmp_path / "graphs.json").write_text(json.dumps({"7": {"width": 100, "height": 80, "objects": objects}}))
    man, pants = "[man](0, 30, 30, 50)", "[pants](5, 30, 35, 50)"
    assert asked(path) == {
        ("7", "Where is the man?", "left", f"the {man} is on the left"),
        ("7", "Where are the pants?", "left", f"the {pants} are on the left"),
        ("7", "What color are the pants?", "blue", f"the {pants} are blue"),
        ("7", "What are the pants made of?", "leather", f"the {pants} are leather"),
        ("7", "What is the man wearing?", "pants", f"the {man} is wearing the {pants}"),
    }


def test_prepare_splits_by_photo_and_reports_what_it_leaves_out(tmp_path, capsys):
    path = write_coco(tmp_path, [[(name, [0, 0, 20, 20], 0)] for name in ["dog", "cat"] * 30])
    (tmp_path / "0.jpg").unlink()
    Image.new("RGB", (50, 40)).save(tmp_path / "1.jpg")
    command = ["prepare", str(path), "--output", str(tmp_path / "out"), "--validation", "0.3", "--test", "0.2"]
    assert main(command) == 0
    report = capsys.readouterr().out
    assert "(missing or unreadable): 1" in report and "differs from the annotations): 1" in report
    photos = [{record["image"] for record in read_records(tmp_path / "out" / f"{name}.jsonl")} for name in SPLITS]
    assert all(photos)
    assert sorted(photo for side in photos for photo in side) == sorted(
        str(tmp_path / f"{i}.jpg") for i in range(2, 60)
    )
    assert main(command) == 1
    assert "already exists" in capsys.readouterr().err


def test_partial_labels_ask_no_absence_or_count(tmp_path):
    path = write_coco(tmp_path, [[(name, [0, 0, 20, 20], 0)] for name in ["dog", "cat"] * 10])
    prepare_annotations(path, tmp_path / "out", Split(0, 0), exhaustive=False)
    assert {record["type"] for record in read_lines(tmp_path / "out/train.jsonl")} == {"where"}


def test_unusable_annotations_name_the_cause(tmp_path):
    path = write_coco(tmp_path, [[("dog", [0.1, 0.1, 0.5, 0.5], 0)]])
    with pytest.raises(ValueError, match="fractions"):
        read_scenes(path)
    with pytest.raises(ValueError, match=r"read as COCO instances: annotations\[1\]: .*'n/a'"):
        read_scenes(write_coco(tmp_path, [[("dog", [1, 1, 5, 5], 0), ("dog", [1, "n/a", 5, 5], 0)]]))
    for text, message in [('{"images": [], "annotations": []}', "'categories' is missing"), ("{", "not valid JSON")]:
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            read_scenes(path)


def test_shape_answers_and_boxes_agree_with_the_pixels(tmp_path):
    prepare_shapes(60, tmp_path, Split(0, 0))
    records = list(read_records(tmp_path / "train.jsonl"))
    assert {record["type"] for record in records} == {"colour", "shape", "relation"}
    for record in records:
        pixels = np.asarray(Image.open(record["image"]))
        masks = {name: (pixels == colour).all(-1) for name, colour in COLOURS.items()}
        colours = {Image.fromarray(mask).getbbox(): name for name, mask in masks.items()}
        boxes = [box for _, box in find_regions(record["explanation"])]
        assert set(boxes) <= set(colours)
        x1, y1, x2, y2 = map(int, boxes[0])
        if record["type"] == "colour":
            assert record["answer"] == colours[boxes[0]]
        elif record["type"] == "shape":
            inside = masks[record["question"].split()[3]][y1:y2, x1:x2]
            kind = "circle" if inside.mean() > 0.7 else "cross"
            assert record["answer"] == ("square" if inside[0, 0] else "triangle" if inside[-1, 0] else kind)
        else:
            right, down = np.subtract(*boxes).reshape(2, 2).sum(0)
            assert {"left": -right, "right": right, "above": -down, "below": down}[record["answer"]] > 0


def test_shapes_depend_on_the_seed_alone(tmp_path):
    contents = []
    for index, seed in enumerate([1, 1, 2]):
        prepare_shapes(5, folder := tmp_path / str(index), Split(0, 0), seed)
        contents.append([(folder / name).read_bytes() for name in ("train.jsonl", "images/4.png")])
    assert contents[0] == contents[1] != contents[2]


def test_real_coco_answers_follow_from_the_raw_annotations(real_data, tmp_path):
    path = real_data / "coco/annotations/instances_val2017.json"
    prepare_annotations(path, tmp_path, Split(validation_ids="0$"))
    raw = json.loads(path.read_text())
    names = {category["id"]: category["name"] for category in raw["categories"]}
    counts = Counter((str(entry["image_id"]), names[entry["category_id"]]) for entry in raw["annotations"])
    balance = Counter()
    records = read_lines(tmp_path / "validation.jsonl")
    assert len(records) > 1000
    for record in records:
        photo = record["id"].split("-")[0]
        assert photo.endswith("0")
        regions = find_regions(record["explanation"])
        name = regions[0].label if regions else record["explanation"].split(" no ")[1]
        if record["type"] == "whether":
            assert (record["answer"] == "yes") == (counts[photo, name] > 0)
            balance[name] += 1 if record["answer"] == "yes" else -1
        else:
            assert counts[photo, name] == (int(record["answer"]) if record["type"] == "count" else 1)
    assert set(balance.values()) == {0}


def test_real_scene_graphs_ask_no_absence_or_count(real_data, tmp_path):
    prepare_annotations(real_data / "gqa/val_sceneGraphs.json", tmp_path, Split())
    assert {record["type"] for record in read_records(tmp_path / "train.jsonl")} == {"where", "attribute", "relation"}


def test_records_as_people_save_them(tmp_path):
    second = {"image": "sub/b.png", "question": "How many?", "answer": [2, "two"], "explanation": ""}
    text = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in (RECORD, second))
    (path := tmp_path / "records.jsonl").write_bytes(text.encode("utf-8-sig"))
    first, second = read_records(path, require_answer=True)
    assert first == {**RECORD, "image": str(tmp_path / "a.png")}
    assert (second["id"], references(second, "answer"), references(second, "explanation")) == ("3", ["2", "two"], [])


def test_photos_lie_beside_a_linked_file_not_its_target(tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs/x").write_text(json.dumps(RECORD))
    (tmp_path / "records.jsonl").symlink_to("blobs/x")
    assert next(read_records(tmp_path / "records.jsonl"))["image"] == str(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "one JSON object"),
        ("[]", "one JSON object"),
        (json.dumps({**RECORD, "image": None}), "'image' is missing"),
        (json.dumps({**RECORD, "question": 5}), "'question' must be text"),
        (json.dumps({**RECORD, "answer": []}), "'answer' is missing"),
        (json.dumps({**RECORD, "answer": True}), "'answer' must be text"),
        (json.dumps({**RECORD, "explanation": "[a](9, 9, 1, 1)"}), "reversed corners"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(tmp_path, line, message):
    (path := tmp_path / "records.jsonl").write_text(f"{json.dumps(RECORD)}\n{line}\n")
    with pytest.raises(ValueError, match=f"records.jsonl, line 2: .*{message}"):
        list(read_records(path, require_answer=True))


def test_english():
    names = ["bus", "person", "wine glass", "strawberry", "toy", "skis", "sheep", "kitchen knife"]
    expected = ["buses", "people", "wine glasses", "strawberries", "toys", "skis", "sheep", "kitchen knives"]
    assert [plural(name) for name in names] == expected
    assert [article(name) for name in ("apple", "sheep", "scissors")] == ["an ", "a ", ""]


def test_metrics_on_worked_cases():
    assert box_iou([[0, 0, 2, 2]], [[1, 1, 3, 3], [5, 5, 5, 5]]).tolist() == [[1 / 7, 0]]
    first, second = [0, 0, 10, 10], [20, 0, 30, 10]
    assert matched_iou([second, [0, 0, 5, 10]], [first, second]) == 0.75
    assert matched_iou([first], [first, second]) == matched_iou([first, second], [first]) == 0.5
    assert matched_iou([], [first]) == 0
    assert is_correct("Dark  Red.", ["blue", "dark red"])
    assert not is_correct("red", ["dark red"])
