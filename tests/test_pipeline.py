import json
import subprocess
import sys

import datasets
import numpy as np
import pytest
import transformers
from helpers import QUESTIONS, SIZES, make_batch, make_model, make_photos, read_lines, write_examples
from PIL import Image, ImageColor

import msgen
from msgen.drawing import PALETTE
from msgen_cli import main

pytestmark = pytest.mark.filterwarnings("ignore:the length limit ended")

EXAMPLES = [{"image": photo, "question": question} for photo, question in zip(make_photos(), QUESTIONS, strict=True)]


@pytest.fixture(scope="module")
def vqa(checkpoint):
    return msgen.load(checkpoint, device="cpu", max_new_tokens=24)


def without_scores(result):
    blank = {"score": None, "calibrated": None}
    return result | blank | {"regions": [region | blank for region in result["regions"]]}


@pytest.mark.parametrize("num_beams", [1, 3])
def test_single_and_batched_calls_match_the_plain_route(vqa, num_beams):
    ids = vqa.model.generate(**make_batch(vqa.processor), num_beams=num_beams, max_new_tokens=24)
    plain = vqa.processor.post_process_explanations(ids, SIZES)
    singles = [vqa(**example, num_beams=num_beams) for example in EXAMPLES]
    batched = vqa(EXAMPLES, batch_size=2, num_beams=num_beams)
    for expected, single, together in zip(plain, singles, batched, strict=True):
        assert without_scores(single) == without_scores(together) == without_scores(expected)
        assert together["score"] == pytest.approx(single["score"], rel=1e-3)
        assert all(0 <= part["score"] <= 1 for part in [single, *single["regions"]])


def test_every_way_to_give_several_questions(vqa):
    expected = [result["explanation"] for result in vqa(EXAMPLES)]
    for results in (
        vqa(make_photos(), QUESTIONS),
        vqa(iter(EXAMPLES), batch_size=2),
        vqa(datasets.Dataset.from_list(EXAMPLES), batch_size=3),
    ):
        assert [result["explanation"] for result in results] == expected
    assert len(vqa(make_photos()[0], QUESTIONS)) == 3
    assert vqa([]) == []


def test_several_results_for_each_question(vqa):
    results = vqa(EXAMPLES, batch_size=2, num_beams=3, num_return_sequences=2)
    assert [len(group) for group in results] == [2, 2, 2]
    assert [without_scores(group[0]) for group in results] == [without_scores(r) for r in vqa(EXAMPLES, num_beams=3)]


def test_the_direct_task(vqa):
    result = vqa(**EXAMPLES[0], direct=True)
    assert result["answer"]
    assert (result["explanation"], result["regions"]) == (None, [])


def test_the_task_is_registered_with_transformers(vqa, checkpoint):
    stock = transformers.pipeline("explained-vqa", model=str(checkpoint), device="cpu")
    assert stock(**EXAMPLES[0], max_new_tokens=24) == vqa(**EXAMPLES[0])


def test_importing_msgen_is_enough_and_help_needs_no_torch():
    for script in (
        "import msgen, transformers.pipelines as p; assert 'explained-vqa' in p.get_supported_tasks()",
        "import sys; sys.modules['torch'] = None; import msgen_cli; msgen_cli.main(['ask', '--help'])",
    ):
        subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_the_command_prints_nothing_but_its_error():
    script = "import msgen_cli; raise SystemExit(msgen_cli.main(['ask', 'missing.jpg', 'Why?']))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "msgen: error: cannot read the photo missing.jpg: No such file or directory\n"


def test_a_saved_pipeline_keeps_its_template(tmp_path):
    model, processor = make_model(order="alpha")
    original = msgen.ExplainedVQAPipeline(model, processor=processor, device="cpu")
    original.save_pretrained(tmp_path)
    reloaded = transformers.pipeline("explained-vqa", model=str(tmp_path), device="cpu")
    assert without_scores(reloaded(**EXAMPLES[0])) == without_scores(original(**EXAMPLES[0]))
    with pytest.raises(ValueError, match="disagree on order"):
        msgen.ExplainedVQAPipeline(model, processor=make_model()[1])


def test_bad_calls(vqa):
    with pytest.raises(ValueError, match="needs an image and a question"):
        vqa(make_photos()[0])
    with pytest.raises(ValueError, match="3 images but 2 questions"):
        vqa(make_photos(), QUESTIONS[:2])
    with pytest.raises(TypeError, match="no option num_beans"):
        vqa(**EXAMPLES[0], num_beans=2)


def test_each_box_and_its_words_share_a_colour():
    result = {"answer": "yes", "explanation": "a [cup](50, 20, 150, 90) by a [spoon](300, 100, 400, 250)"}
    pixels = np.asarray(msgen.draw(Image.new("RGB", (500, 300), "gray"), result))
    columns = []
    for colour, box in zip(PALETTE, [(50, 20, 150, 90), (300, 100, 400, 250)], strict=False):
        found = (pixels == ImageColor.getrgb(colour)).all(-1)
        assert Image.fromarray(found[:300]).getbbox() == box
        columns.append(np.nonzero(found[300:])[1])
    assert columns[0].max() < columns[1].min()


def test_long_text_wraps_inside_the_figure():
    figure = msgen.draw(Image.new("RGB", (3, 900), "gray"), {"answer": "word " * 60 + "W" * 100})
    text = np.asarray(figure)[900:]
    assert len(text) > 300
    assert (text[:, -5:] == 255).all()


def test_ask_prints_json_and_draws(vqa, checkpoint, tmp_path, capsys):
    make_photos()[0].save(photo := tmp_path / "photo.png")
    command = ["ask", str(photo), QUESTIONS[0], "--model", str(checkpoint), "--max_new_tokens", "24", "--device", "cpu"]
    assert main([*command, "--json", "--draw", str(tmp_path / "out.png")]) == 0
    expected = vqa(**EXAMPLES[0])
    assert json.loads(capsys.readouterr().out) == expected
    assert Image.open(tmp_path / "out.png").tobytes() == msgen.draw(photo, expected, QUESTIONS[0]).tobytes()

    assert main(command) == 0
    answer, explanation = capsys.readouterr().out.splitlines()
    assert answer.startswith("Answer: ") and explanation.startswith("Because ")
    assert (answer + explanation).isprintable()

    assert main([*command, "--draw", str(photo)]) == 1
    assert "would overwrite the photo" in capsys.readouterr().err


def test_predict_reports_a_bad_photo_in_its_row_and_goes_on(vqa, checkpoint, tmp_path, capsys):
    questions, output = write_examples(tmp_path), tmp_path / "out" / "predictions.jsonl"
    (tmp_path / "0-1.png").write_text("not a photo")
    command = ["predict", str(questions), "--model", str(checkpoint), "--max_new_tokens", "24", "--output"]
    assert main([*command, str(output)]) == 1
    assert "1 of 3 rows failed" in capsys.readouterr().err
    first, second, third = read_lines(output)
    assert (first["id"], first["image"], first["question"]) == ("000", "../0-0.png", QUESTIONS[0])
    assert "0-1.png" in second["error"] and "answer" not in second
    assert [row["explanation"] for row in (first, third)] == [result["explanation"] for result in vqa(EXAMPLES[::2])]

    before = questions.read_bytes()
    assert main([*command, str(questions)]) == 1
    assert questions.read_bytes() == before


def test_predict_stops_at_once_on_an_option_that_no_row_can_meet(checkpoint, tmp_path, capsys):
    output = tmp_path / "predictions.jsonl"
    command = ["predict", str(write_examples(tmp_path)), "--model", str(checkpoint), "--output", str(output)]
    assert main([*command, "--max_new_tokens", "3"]) == 1
    assert "too short for the template" in capsys.readouterr().err
    assert not output.exists()
