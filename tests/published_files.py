"""Invented data sets in the layouts that their makers publish."""

import json
import pickle

from PIL import Image

PHOTOS = range(70, 82)


def dump(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def photo(path, shade):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (100, 80), (shade, 200 - shade, 0)).save(path)


def gqa(folder, explanations=None):
    """Two questions on each photo, of which the second is unbalanced. Returns the flags for GQA-REX."""
    questions, graphs = {}, {}
    for number in PHOTOS:
        photo(folder / f"images/{number}.jpg", number)
        mug = {"name": "coffee mug", "x": -2, "y": 10, "w": 32, "h": 20, "attributes": [], "relations": []}
        table = {**mug, "name": "table", "x": 0, "y": 40, "w": 100, "h": 40}
        graphs[number] = {"width": 100, "height": 80, "objects": {"501": mug, "502": table}}
        for index in range(2):
            questions[f"0{number}{index}"] = {
                **{"imageId": str(number), "question": "What color is the mug?", "answer": "red"},
                **{"isBalanced": not index, "types": {"structural": "query", "semantic": "attr"}},
            }
    texts = explanations or {f"0{number}0": "(obj:501) on white (obj:502) is red" for number in PHOTOS}
    return [
        dump(folder / "rex/processed_explanation_train.json", texts),
        *("--questions", dump(folder / "train_all_questions.json", questions)),
        *("--scene_graphs", dump(folder / "train_sceneGraphs.json", graphs)),
    ]


def coco_images(folder):
    names = {number: f"COCO_train2014_{number:012d}.jpg" for number in PHOTOS}
    for number, name in names.items():
        photo(folder / "train2014" / name, number)
    return [{"id": number, "file_name": name, "width": 100, "height": 80} for number, name in names.items()]


def captions(folder):
    annotations = [{"image_id": n, "caption": text} for n in PHOTOS for text in ("A red\nmug. ", f"Mug number {n}.")]
    content = {"info": {}, "images": coco_images(folder), "annotations": annotations}
    return dump(folder / "annotations/captions_train2014.json", content)


def refcoco(folder):
    annotations = [{"id": 1000 + number, "image_id": number, "bbox": [10.5, 15, 60, 40]} for number in PHOTOS]
    path = dump(folder / "refcoco/instances.json", {"images": coco_images(folder), "annotations": annotations})
    refs = [
        {
            **{"ann_id": 1000 + number, "image_id": number, "file_name": "COCO_train2014_0_2.jpg"},
            "split": {70: "testA", 71: "val"}.get(number, "train"),
            "sentences": [{"sent_id": number, "raw": "Left mug", "sent": "left [mug]"}],
        }
        for number in PHOTOS
    ]
    (path := path.with_name("refs(unc).p")).write_bytes(pickle.dumps(refs, 2))
    return path


def vqa(folder):
    coco_images(folder)
    questions = [{"question_id": 1000 * number, "image_id": number, "question": "How many mugs?"} for number in PHOTOS]
    votes = [{"answer": answer} for answer in ["3"] + ["2"] * 9]
    dump(folder / "v2_OpenEnded_mscoco_train2014_questions.json", {"data_subtype": "train2014", "questions": questions})
    answers = [{"question_id": q["question_id"], "answer_type": "number", "answers": votes} for q in questions]
    return dump(folder / "v2_mscoco_train2014_annotations.json", {"annotations": answers})
