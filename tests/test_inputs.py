"""Photos, files and text as people bring them."""

import csv
import io
import json
import os
import struct
import subprocess
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import make_model
from PIL import Image

from msgen.data.records import read_records
from msgen.training.checks import check_records
from msgen.training.data import load_record_files
from msgen_cli import main
from processing_msgen import load_photo, photo_size

CORNERS = np.array([[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [128, 128, 128]]], np.uint8)
UPRIGHT = CORNERS.repeat(32, 0).repeat(48, 1)
# How a camera stores the upright picture under each EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}
ROWS = [
    {"id": "007", "image": "é/猫.jpg", "question": 'Is "it" red, or; blue?', "answer": "NA", "note": "x"},
    {"id": "08", "image": "b.jpg", "question": "Сколько?\nTwo lines", "answer": "2", "note": "y"},
    {"id": "1e3", "image": "b.jpg", "question": "Which?", "answer": "None", "note": "z"},
]


def assert_looks_like(source, expected):
    assert photo_size(source) == expected.shape[:2]
    for min_side in (None, 64):
        assert np.abs(np.asarray(load_photo(source, min_side), int) - expected).mean() < 6


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "heic"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_comes_out_upright(tmp_path, suffix, orientation):
    exif, path = Image.Exif(), tmp_path / f"photo.{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(STORED[orientation].copy()).save(path, exif=exif.tobytes())
    for source in (path, path.read_bytes(), Image.open(path)):
        assert_looks_like(source, UPRIGHT)


def test_a_malformed_tag_beside_the_orientation_does_no_harm():
    entries = struct.pack(">HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack(
        ">HHI4s", 0x011A, 2, 3, b"72"
    )  # a resolution as text
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + entries + bytes(4)
    Image.fromarray(STORED[6].copy()).save(file := io.BytesIO(), "JPEG", exif=exif)
    assert_looks_like(file.getvalue(), UPRIGHT)
    assert_looks_like(load_photo(file.getvalue()), UPRIGHT)
    make_model()[1](photo := Image.open(file), "Why?")
    assert_looks_like(photo, UPRIGHT)


def test_every_kind_of_pixel(tmp_path):
    grey = UPRIGHT[..., :1].repeat(3, -1)
    clear = np.dstack([UPRIGHT, 255 * (UPRIGHT[..., 0] > 0).astype(np.uint8)])
    on_white, deep = np.where(clear[..., 3:], UPRIGHT, 255), 257 * grey[..., 0].astype(np.uint16)
    for name, photo, expected in [
        ("a.bmp", Image.fromarray(UPRIGHT), UPRIGHT),
        ("a.gif", Image.fromarray(UPRIGHT).quantize(), UPRIGHT),
        ("b.gif", Image.fromarray(clear), on_white),
        ("a.jpg", Image.fromarray(UPRIGHT).convert("CMYK"), UPRIGHT),
        ("b.jpg", Image.fromarray(grey[..., 0]), grey),
        ("a.png", Image.fromarray(clear), on_white),
        ("b.png", Image.fromarray(deep), grey),
        ("a.tiff", Image.fromarray(deep.astype(">u2")), grey),
    ]:
        photo.save(tmp_path / name)
        assert_looks_like(tmp_path / name, expected)
    for array, expected in [(UPRIGHT, UPRIGHT), (UPRIGHT / 255, UPRIGHT), (deep, grey), (clear, on_white)]:
        assert_looks_like(array, expected)
    assert_looks_like(UPRIGHT.transpose(2, 0, 1), UPRIGHT)
    assert_looks_like(clear[..., [0, 3]], np.where(clear[..., 3:], grey, 255))
    with pytest.raises(ValueError, match="not one photo"):
        load_photo(UPRIGHT[None])


@pytest.mark.parametrize("shape", [(1, 1), (3, 3), (1, 5000), (5000, 2)])
def test_tiny_and_thin_photos_keep_their_shape(shape):
    array = np.full((*shape, 3), (200, 10, 90), np.uint8)
    assert_looks_like(array, array)
    assert make_model()[1](array, "Why?", return_tensors="pt").pixel_values.shape == (1, 3, 32, 32)


def test_what_is_no_usable_photo_is_refused_by_name(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 90, 3), np.uint8))
    for suffix in ("jpg", "png", "webp", "tiff", "gif", "bmp", "heic"):
        noise.save(path := tmp_path / f"cut.{suffix}")
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    noise.save(tmp_path / "program.eps")
    (tmp_path / "text.jpg").write_text("text")
    Image.new("1", (70_000, 1)).save(tmp_path / "long.png")
    Image.new("F", (9, 9), 0.5).save(tmp_path / "float.tiff")
    for path in tmp_path.iterdir():
        with pytest.raises(OSError, match=f"cannot read the photo .*{path.name}"):
            load_photo(path)

    (records := tmp_path / "records.jsonl").write_text(
        '{"id": "q7", "image": "cut.jpg", "question": "a", "answer": "b"}'
    )
    model, processor = make_model()
    with pytest.raises(ValueError, match=r"record q7 .*cut\.jpg.*truncated"):
        check_records(load_record_files([str(records)]), "train", processor, model.config)


def as_table(delimiter, header=None, **options):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, **options)
    writer.writerows([header or ROWS[0], *(row.values() for row in ROWS)])
    return text.getvalue()


FILES = {
    "plain.jsonl": "\n".join(map(json.dumps, ROWS)),
    "lines.json": "\ufeff" + "".join(json.dumps(row, ensure_ascii=False) + "\r\n\r\n" for row in ROWS),
    "list.json": "\ufeff\n" + json.dumps(ROWS, indent=2).replace('"question"', '"Question"'),
    "plain.csv": as_table(",", lineterminator="\n"),
    "excel.CSV": "\ufeff" + as_table(";", ["ID", "Image", " QUESTION ", "Answer", "note"]) + ";;;;\r\n\r\n",
    "quoted.csv": "\r\n" + as_table(",", quoting=csv.QUOTE_ALL),
    "plain.tsv": as_table("\t"),
}


@pytest.mark.parametrize("name", [*FILES, "plain.parquet"])
def test_every_format_gives_the_same_records(tmp_path, name):
    if name in FILES:
        (tmp_path / name).write_bytes(FILES[name].encode())
    else:
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / name)
    assert list(read_records(tmp_path / name)) == [row | {"image": str(tmp_path / row["image"])} for row in ROWS]


def test_records_come_whole_through_a_pipe():
    source, sink = os.pipe()
    os.write(sink, b'{"id": 1.10, "image": "a.jpg", "question": "Why?"}\n' * 300)
    os.close(sink)
    assert [record["id"] for record in read_records(f"/dev/fd/{source}")] == ["1.10"] * 300
    os.close(source)


@pytest.mark.parametrize("delimiter", ";\t")
def test_commas_in_other_columns_do_not_matter(tmp_path, delimiter):
    (path := tmp_path / "a.csv").write_text(
        'image;question;x,y,z,w;candidates\na;b;1,2,3,4;["c", "d"]'.replace(";", delimiter)
    )
    (record,) = read_records(path)
    assert (record["x,y,z,w"], record["candidates"]) == ("1,2,3,4", ["c", "d"])


def test_json_numbers_stay_as_typed(tmp_path):
    lines = (f'{{"image": "a", "question": "b", "answer": {text}, "explanation": NaN}}\n' for text in ("2", "2.50"))
    (path := tmp_path / "records.jsonl").write_text("".join(lines))
    records = load_record_files([str(path)])
    assert [(row["answer"], row["explanation"]) for row in records] == [(["2"], []), (["2.50"], [])]


def test_an_address_is_a_path_like_any_other(tmp_path):
    (path := tmp_path / "records.csv").write_text("image,question\nhttp://127.0.0.1:9/a.jpg,Why?")
    (record,) = read_records(path)
    with pytest.raises(OSError, match="No such file"):
        load_photo(record["image"])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "image,question\na.jpg,Red, or blue?", r"a\.csv, row 2: it has 3 cells.*needs quotes"),
        ("a.csv", "image,question,answer\na.jpg,Why?,so\nb.jpg,Why?", "row 3: it has 2 cells"),
        ("a.csv", 'image,question\na.jpg,"Why?\nb.jpg,How?', "row 2: its quotes"),
        ("a.csv", "image,question,Question\na,b,c", "two fields are named 'question'"),
        ("a.csv", "photo,question\na,b", "row 2: 'image' is missing"),
        ("a.csv", "", "must name the columns"),
        ("a.csv", "image,question\na,caf\udce9", "not UTF-8"),
        ("a.tsv", "image\tquestion\na\tWhat is [it](9, 9, 1, 1)?", "row 2: .*reversed corners"),
        ("a.tsv", "image\tquestion\texplanation\na\tb\t[it](0.1, 0.2, 0.5, 1.02)", "row 2: .*fractions"),
        ("a.tsv", "image\tquestion\texplanation\na\tb\t" + "[a](1, 1, 2, 2)" * 501, "row 2: .*limit is 500"),
        ("a.tsv", "image\tquestion\na\t" + "why " * 1001, "row 2: .*limit is 4,000"),
        ("a.json", '[{"image": "a", "question": "b"}, 3]', "row 2: expected a JSON object"),
        ("a.json", "[" * 100_000, "nested too deeply|not a valid JSON list"),
        ("a.jsonl", r'{"image": "a", "question": "\ud83d"}', "line 1: .*not valid Unicode"),
        ("a.jsonl", '{"image": "", "question": "a"}', "line 1: 'image' must be a path"),
        ("a.parquet", "text", r"a\.parquet is not a readable Parquet file"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_bad_file_is_refused_with_its_row_and_cause(tmp_path, name, text, message):
    (tmp_path / name).write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(ValueError, match=message):
        list(read_records(tmp_path / name))


def test_parquet_numbers_that_lost_their_form_are_refused(tmp_path):
    table = pyarrow.Table.from_pylist([{"image": "a", "question": "b", "answer": 2.0}])
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=r"cannot tell 2 from 2\.0"):
        list(read_records(path))


def test_control_characters_do_not_reach_the_terminal(checkpoint, tmp_path, capsys):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"id": "\x1b[2J", "image": "\x1b]0;x\x07", "question": "?"}))
    command = ["predict", str(path), "--output", str(tmp_path / "b.jsonl"), "--model", str(checkpoint)]
    assert main(command) == main(["ask", "\x1b[31m.jpg", "Why?"]) == 1
    assert capsys.readouterr().err.replace("\n", "").isprintable()


CAPPED = """
import resource, sys
import pytest
from PIL import Image
import msgen
from processing_msgen import parse_notation

vqa, folder = msgen.load(sys.argv[1], device="cpu", max_new_tokens=8), sys.argv[2]
vqa(Image.new("RGB", (9, 9)), "Why?")
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(resource.getrusage(0)[:2])) + 60,) * 2)
assert vqa(f"{folder}/phone.jpg", "Why?")["answer"]
for photo, question, options in [
    (f"{folder}/bomb.png", "Why?", {}),
    (f"{folder}/phone.jpg", "why " * 10**7, {}),
    (f"{folder}/phone.jpg", "Why?", {"explanation": "[a](1, 1, 2, 2)" * 10**6}),
    (f"{folder}/phone.jpg", "Why?", {"candidates": ["a"] * 10**7}),
]:
    with pytest.raises((OSError, ValueError), match="limit|1 to 5000"):
        vqa(photo, question, **options)
for unit in ("[", "[a", "[a](1", "[a]( ", "\\\\", "[\\\\[", "](1,"):  # a parser in quadratic time would take hours
    parse_notation(unit * 500_000)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_limits_hold_under_a_cap_on_memory_and_time(checkpoint, tmp_path):
    Image.new("RGB", (8160, 6144), "teal").save(tmp_path / "phone.jpg")
    Image.new("1", (20_000, 20_000)).save(tmp_path / "bomb.png")
    done = subprocess.run([sys.executable, "-c", CAPPED, checkpoint, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
