"""The readers of the paper's data sets, through `msgen prepare`."""

import io
import json
import os
import pickle
from pathlib import Path

import datasets
import numpy as np
import published_files as files
import pytest
from PIL import Image

from msgen.data.records import read_records
from msgen_cli import main
from processing_msgen import find_regions

MUG, TABLE = "[coffee mug](0, 10, 30, 30)", "[table](0, 40, 100, 80)"


@pytest.fixture
def prepare(tmp_path, capsys):
    """Returns each split's records, and what was printed."""

    def call(*flags, status=0, output="out"):
        assert main(["prepare", *map(str, flags), "--output", str(tmp_path / output)]) == status
        printed = capsys.readouterr()
        splits = {path.stem: list(read_records(path)) for path in (tmp_path / output).glob("*.jsonl")}
        return splits, printed.err if status else printed.out

    return call


def test_gqa_keeps_balanced_questions_with_their_types(tmp_path, prepare):
    questions = files.gqa(tmp_path)[2]
    (tmp_path / "images/71.jpg").unlink()
    assert "1 photos are missing" in prepare(questions, "--split", "val", status=1)[1]
    splits, printed = prepare(questions, "--validation_ids", ".")
    assert splits["validation"][0] == {
        **{"id": "0700", "image": str(tmp_path / "images/70.jpg"), "question": "What color is the mug?"},
        **{"answer": "red", "type": "query", "semantic_type": "attr", "form": "open"},
    }
    assert "validation: 11\n" in printed
    assert "(not balanced): 12\n" in printed
    assert "(photo missing or unreadable): 1\n" in printed
    assert "val: 24\n" in prepare(questions, "--split", "val", "--unbalanced", "--without_photos", output="all")[1]
    files.photo(tmp_path / "images/71.jpg", 0)
    assert "from other files, photos or flags" in prepare(questions, "--validation_ids", ".", status=1)[1]
    assert "0700 comes twice" in prepare(questions, questions, status=1, output="twice")[1]


def test_the_result_is_reused_until_a_file_changes(tmp_path, prepare):
    flags = files.gqa(tmp_path)
    first = prepare(*flags)
    written = (tmp_path / "out/train.jsonl").stat().st_mtime_ns
    assert prepare(*flags) == first
    assert (tmp_path / "out/train.jsonl").stat().st_mtime_ns == written
    flags[-1].write_text(flags[-1].read_text().replace("table", "desk"))
    assert "from other files" in prepare(*flags, status=1)[1]


def test_a_cut_file_is_named_and_leaves_nothing(tmp_path, prepare):
    questions = files.gqa(tmp_path)[2]
    questions.write_text(questions.read_text()[:-50])
    assert f"{questions} is not valid JSON" in prepare(questions, status=1)[1]
    assert not os.listdir(tmp_path / "out")


def test_raw_rex(tmp_path, prepare):
    cases = [
        ("(obj:501),(obj:502) are not(red)", f"{MUG}, {TABLE} are not red"),
        ("there is no (obj*:horse ) on 1749668 by (obj*:_)", "there is no horse on table by object"),
        ("(obj:501) is located at (0.2,0.4)", f"{MUG} is located at @5"),
        ("(obj:501) is located at (1.0,0.0)", f"{MUG} is located at @4"),
        *[(text, None) for text in ("(obj:501) is ERROR", "(obj*:scene) is cloudy", "(obj:999) is red", "")],
    ]
    texts = {f"0{number}0": text for number, (text, _) in zip(files.PHOTOS, cases, strict=False)} | {"5": "stray"}
    splits, printed = prepare(*files.gqa(tmp_path, texts), "--split", "val")
    assert [record.get("explanation") for record in splits["val"]] == [text for _, text in cases] + [None] * 4
    for note in ("program failed): 2", "has no box): 1", "none for the question): 5", "no such question): 1"):
        assert note in printed


def test_converted_rex_takes_the_detectors_boxes_or_the_true_ones(tmp_path, prepare):
    flags = [*files.gqa(tmp_path, {"0700": "#1 under #0 is at @5"}), "--split", "val"]
    assert "needs --boxes" in prepare(*flags, status=1)[1]
    (tmp_path / "box").mkdir()
    np.save(tmp_path / "box/70.npy", np.array([[0.2, 10, 29, 30], [50, 0, 100.6, 20]], np.float32))
    found = prepare(*flags, "--boxes", tmp_path / "box")[0]["val"][0]["explanation"]
    assert found == "[object](50, 0, 100, 20) under [coffee mug](0, 10, 29, 30) is at @5"
    annotated = files.dump(tmp_path / "grounding_annotation.json", {"0700": {"roi": ["502", "501"]}})
    found = prepare(*flags, "--boxes", annotated, output="true")[0]["val"][0]["explanation"]
    assert found == f"{TABLE} under {MUG} is at @5"


def test_sme_resolves_each_box_by_the_longest_name_before_it(tmp_path, prepare):
    entry = {
        **{"imageId": "70", "question": "Where?", "answer": "left"},
        "explanation": "The street sign [BOX] by the sign [BOX] and the sign [BOX] is located here [BOX].",
        "boxes": {
            "sign": [[[1, 1, 2, 2]], [[3, 3, 4, 4], [5, 5, 6, 6]]],
            "street sign": [[[-1, 0, 9, 9]]],
            "LOC": [[[0, 0, 9, 9]]],
        },
    }
    path = files.dump(tmp_path / "SME_val.json", {"01": entry, "02": entry | {"explanation": "The design [BOX]."}})
    splits, printed = prepare(path, "--split", "val", "--without_photos")
    assert [record.get("explanation") for record in splits["val"]] == [
        "the [street sign](0, 0, 9, 9) by the [sign](1, 1, 2, 2) and the [sign](3, 3, 4, 4) and [sign](5, 5, 6, 6) "
        "is located [here](0, 0, 9, 9)",
        None,
    ]
    assert "follows no name that has one): 1" in printed


def test_every_caption_trains_and_all_are_references(tmp_path, prepare):
    splits, _ = prepare(files.captions(tmp_path), "--validation_ids", "70$")
    assert [record["answer"] for record in splits["validation"]] == [["A red mug.", "Mug number 70."]]
    assert [record["answer"] for record in splits["train"][:3]] == ["A red mug.", "Mug number 71.", "A red mug."]


def test_refcoco_keeps_its_own_splits(tmp_path, prepare):
    splits, _ = prepare(files.refcoco(tmp_path), "--validation_ids", "7[012]$", "--test_ids", "73$")
    assert {name: len(rows) for name, rows in splits.items()} == {"testA": 1, "val": 1, "validation": 1, "train": 9}
    assert prepare(files.refcoco(tmp_path), "--split", "testA", output="one")[0] == {"testA": splits["testA"]}
    (record,) = splits["testA"]
    assert find_regions(record["explanation"]) == [("left [mug]", (10.5, 15, 70.5, 55))]
    assert record["image"] == str(tmp_path / "train2014/COCO_train2014_000000000070.jpg")


def test_a_pickle_from_python_2_opens_and_one_with_code_does_not_run(tmp_path, prepare):
    path = files.refcoco(tmp_path)
    path.write_bytes(
        b"(lp0\n(dp1\nS'ann_id'\nI1070\nsS'image_id'\nI70\nsS'split'\nS'val'\nsS'sentences'\n"
        b"(l(dS'sent_id'\nI8\nsS'sent'\nS'caf\\xc3\\xa9'\nsasa."
    )
    assert prepare(path)[0]["val"][0]["question"] == 'Where is "café"?'

    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path.write_bytes(pickle.dumps([Maker()]))
    assert "it asks to run posix.mkdir" in prepare(path, status=1, output="other")[1]
    assert not (tmp_path / "made").exists()


def test_vqa_joins_its_two_files_and_reads_questions_alone(tmp_path, prepare):
    record = prepare(files.vqa(tmp_path), "--split", "val")[0]["val"][0]
    assert (record["id"], record["answer"], record["type"]) == ("70000", ["2"] * 9 + ["3"], "number")
    questions = {"questions": [{"question_id": 5, "image_id": 9, "question": "Why?"}], "data_subtype": "test-dev2015"}
    files.photo(photo := tmp_path / "test2015/COCO_test2015_000000000009.jpg", 0)
    splits, _ = prepare(files.dump(tmp_path / "dev.json", questions), "--split", "test", output="dev")
    assert splits == {"test": [{"id": "5", "image": str(photo), "question": "Why?"}]}


def write_hub_set(folder, configs):
    """A repository of Parquet files, as the Hub serves it."""
    card = []
    for config, splits in configs.items():
        card.append(
            {"config_name": config, "data_files": [{"split": s, "path": f"{config}/{s}.parquet"} for s in splits]}
        )
        for split, rows in splits.items():
            (folder / config).mkdir(parents=True, exist_ok=True)
            table = datasets.Dataset.from_list(rows)
            table = table.cast_column("image", datasets.Image()) if "image" in rows[0] else table
            table.to_parquet(folder / config / f"{split}.parquet")
    (folder / "README.md").write_text(f"---\n{json.dumps({'configs': card})}\n---\n")
    return folder


def embedded():
    Image.new("RGB", (100, 80), "red").save(file := io.BytesIO(), "JPEG")
    return {"bytes": file.getvalue(), "path": None}


def test_hub_gqa_joins_its_two_configurations(tmp_path, prepare):
    row = {"id": "012", "imageId": "n7", "question": "Who?", "answer": "man", "isBalanced": True}
    configs = {
        "val_balanced_instructions": {"val": [row]},
        "val_balanced_images": {"val": [{"id": "n7", "image": embedded()}]},
    }
    splits, _ = prepare(write_hub_set(tmp_path / "GQA", configs), "--config", "val_balanced_instructions")
    photo = tmp_path / "out/images/n7.jpg"
    assert splits == {"val": [{"id": "012", "image": str(photo), "question": "Who?", "answer": "man"}]}
    assert photo.read_bytes() == embedded()["bytes"]


def test_hub_vqa_writes_a_repeated_photo_once(tmp_path, prepare):
    rows = [
        {"question_id": key, "question": "How many?", "image": embedded(), "answers": answers}
        for key, answers in ((1, [{"answer": "2"}] * 10), (2, None))
    ]
    folder = write_hub_set(tmp_path / "VQAv2", {"default": {"validation": rows}})
    splits, _ = prepare(folder)
    assert [record.get("answer") for record in splits["val"]] == [["2"] * 10, None]
    assert len(os.listdir(tmp_path / "out/images")) == 1
    assert len(prepare(folder / "default/validation.parquet", "--split", "all", output="file")[0]["all"]) == 2
    (tmp_path / "script").mkdir()
    (tmp_path / "script/script.py").write_text("")
    assert "as a Hub data set" in prepare(tmp_path / "script", status=1, output="other")[1]


def test_both_hub_copies_of_refcoco_give_the_same_box(tmp_path, prepare):
    lmms = {"question_id": "1", "question": "?", "image": embedded(), "answer": ["left mug"], "bbox": [10, 15, 60, 40]}
    jxu = {"captions": ["left mug"], "sent_ids": [8], "bbox": [10, 15, 70, 55], "image_path": "coco/train2014/a.jpg"}
    files.photo(tmp_path / "photos/a.jpg", 0)
    first, _ = prepare(
        write_hub_set(tmp_path / "lmms", {"default": {name: [lmms] for name in ("test", "testA", "testB")}})
    )
    folder = write_hub_set(tmp_path / "jxu", {"default": {"test": [jxu], "testB": [jxu]}})
    second, _ = prepare(folder, "--images", tmp_path / "photos", output="second")
    assert [len(first[name]) for name in ("test", "testA", "testB")] == [1, 1, 1]
    assert first["testA"][0]["explanation"] == second["testA"][0]["explanation"] == "[left mug](10, 15, 70, 55)"


def test_visual_cot_and_an_unknown_layout(tmp_path, prepare):
    files.photo(tmp_path / "7.jpg", 0)
    row = {"question": "Who?", "answer": "man", "image": "7.jpg", "width": 100, "height": 80, "bboxs": [[1, 2, 30, 40]]}
    rows = [row, row | {"bboxs": [[1, 2, 300, 40]]}, row | {"width": 200}]
    (path := tmp_path / "gqa_cot_train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (other := tmp_path / "cub_cot_train.jsonl").write_text(json.dumps(row))
    splits, printed = prepare(path, other, "--split", "all")
    explained = "it is seen in the [region](1, 2, 30, 40)"
    assert [record.get("explanation") for record in splits["all"]] == [explained, None, None, explained]
    assert "does not fit the photo): 1" in printed
    assert "(upright size differs from the annotations): 1" in printed
    path.write_text('{"text": "a"}')
    assert "no known layout has the columns text" in prepare(path, status=1, output="other")[1]


def test_real_files(real_data, prepare):
    samples, flags = real_data / "samples", ("--split", "all", "--without_photos")
    ood, _ = prepare(*sorted(real_data.glob("gqa/ood_testdev_*.json")), "--split", "test")
    assert [sum(record["ood"] == part for record in ood["test"]) for part in ("head", "tail")] == [1733, 1063]
    sme, _ = prepare(samples / "sme/SME_test_sample10.json", *flags, output="sme")
    assert [len(find_regions(record["explanation"])) for record in sme["all"]] == [2, 2, 1, 2, 2, 2, 3, 2, 1, 2]
    captions, _ = prepare(real_data / "coco/annotations/captions_val2017.json", "--split", "all", output="captions")
    assert sum(len(record["answer"]) for record in captions["all"]) == 12711
    for path in samples.glob("refcoco/*.jsonl"):
        (records,) = prepare(path, "--without_photos", output=path.stem)[0].values()
        first = json.loads(path.read_text().partition("\n")[0])
        assert (len(records), Path(records[0]["image"]).name) == (500, first["img_path"])
        assert find_regions(records[0]["explanation"]) == [(first["expression"], pytest.approx(tuple(first["bbox"])))]
