"""Write the default model's training data from COCO and GQA, for examples/recipes/default.yaml."""

import argparse
import dataclasses
import json
import math
import random
import re
from collections import Counter, defaultdict
from pathlib import Path

from tqdm.auto import tqdm

from msgen.corpus.boxes import box_questions
from msgen.corpus.detector import DETECTOR, Detector, detect_things, name_shares
from msgen.corpus.donor import Donor, explain, open_questions
from msgen.corpus.lexicon import COLORS, SYNONYMS
from msgen.corpus.sentences import caption_questions, with_caption_names
from msgen.corpus.varied import Asker, Vocabulary
from msgen.data.annotations import Scene, read_scenes
from msgen.data.prepare import find_photos, question_record
from msgen.data.questions import Question
from msgen.data.records import write_records
from msgen.hardware import fastest_dtype, named_dtype
from msgen.smolvlm import VLM_DONOR

# Questions of each kind on a photo. Scene graphs support more kinds, and there are usually fewer of them.
ON_CLASSES = {"whether": 1.6, "count": 0.5, "which": 0.3, "pointed": 0.3}
ON_CAPTION_NAMES = {"where": 0.5, "side": 0.5, "pair": 0.4, "category": 0.7, "pointed": 0.2}
ON_GRAPHS = {"where": 1, "side": 2, "pair": 2, "whether": 4, "attribute": 6, "relation": 7, "category": 2, "pointed": 1}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coco", type=Path, nargs="+", required=True, help="instances_*.json, with captions beside")
    parser.add_argument("--scene_graphs", type=Path, required=True)
    parser.add_argument("--questions", type=Path, required=True, help="GQA questions on those photos")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--coco_validation_ids", default="0$", help="these photos are left out")
    parser.add_argument("--gqa_validation_ids", default="[01]$")
    parser.add_argument("--max_photos", type=int, help="of COCO, those with the rarest classes first")
    parser.add_argument("--asked_share", type=float, default=1.0, help="of those; the rest only train the Pointer")
    parser.add_argument("--detected_share", type=float, default=1.0, help="of those too, for the detector")
    parser.add_argument("--graph_share", type=float, default=1.0, help="of the usual questions on each scene graph")
    parser.add_argument("--donor", default=VLM_DONOR)
    parser.add_argument("--detector", default=DETECTOR, help="an OWL-ViT")
    parser.add_argument("--dtype", type=named_dtype, default=fastest_dtype(use_cpu=True))
    parser.add_argument("--vision_cache_dir", default="runs/vision-cache")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def training_scenes(path: Path, held_out: str) -> list[Scene]:
    scenes = [scene for scene in read_scenes(path) if scene.things and not re.search(held_out, scene.id)]
    folder = find_photos(path, None, [scene.file_name for scene in scenes])
    return [dataclasses.replace(scene, file_name=str(folder / scene.file_name)) for scene in scenes]


def read_captions(paths: list[Path]) -> dict[str, list[str]]:
    captions = defaultdict(list)
    for path in paths:
        for entry in json.loads(path.with_name(path.name.replace("instances", "captions")).read_bytes())["annotations"]:
            captions[str(entry["image_id"])].append(entry["caption"])
    return captions


def main() -> None:
    args = parse_arguments()
    if args.output.exists():
        raise SystemExit(f"{args.output} already exists; remove it or choose another --output")
    rng = random.Random(args.seed)
    graphs = training_scenes(args.scene_graphs, args.gqa_validation_ids)
    coco = [scene for path in args.coco for scene in training_scenes(path, args.coco_validation_ids)]
    counts = Counter(name for scene in coco for name in scene.names)
    coco.sort(key=lambda scene: -sum(counts[name] ** -0.5 for name in scene.names))
    coco = rng.sample(coco[: args.max_photos], len(coco[: args.max_photos]))
    captions = read_captions(args.coco)
    named = [with_caption_names(scene, captions[scene.id]) for scene in coco]
    asked = int(args.asked_share * len(coco))

    questions: list[Question] = []
    on_graphs = {kind: count * args.graph_share for kind, count in ON_GRAPHS.items()}
    for scenes, kinds in ((coco[:asked], ON_CLASSES), (named[:asked], ON_CAPTION_NAMES), (graphs, on_graphs)):
        vocabulary = Vocabulary(scenes)
        for asker in (Asker(scene, vocabulary, rng) for scene in scenes):
            questions += [question for kind, count in kinds.items() for question in asker.ask(kind, count)]
    for scene in coco[:asked]:
        found = list(caption_questions(scene, captions[scene.id]))
        questions += rng.sample(found, min(2, len(found)))
    by_id = {scene.id: scene for scene in graphs}
    real = [
        Question(by_id[entry["imageId"]], "real", entry["question"], entry["answer"], [])
        for entry in json.loads(args.questions.read_bytes()).values()
        if entry["imageId"] in by_id
    ]
    donor = Donor(args.donor, args.vision_cache_dir, args.dtype)
    questions += [*real, *explain(donor, real), *open_questions(donor, named[:asked:2], rng)]

    # Both "person" and what the captions say must find the box.
    pointed = [*(rng.choice([scene, renamed, renamed]) for scene, renamed in zip(coco, named, strict=True)), *graphs]
    known = {*counts, *COLORS, *(word for words in SYNONYMS.values() for word in words)}
    shares = name_shares(graphs, (caption for scene in coco for caption in captions[scene.id]), known)
    detector = Detector(args.detector, list(shares), args.dtype)
    searched = coco[: math.ceil(args.detected_share * len(coco))]
    seen = [detector(scene.file_name) for scene in tqdm(searched, desc="Detecting", disable=None)]
    pointed += detect_things(searched, seen, shares, captions)
    boxes = [question for scene in pointed for question in box_questions(scene, rng)]
    for name, group in (("train", questions), ("pointer", boxes)):
        records = (question_record(q, str(index), q.scene.file_name) for index, q in enumerate(group))
        print(name, write_records(args.output / f"{name}.jsonl", records), dict(Counter(q.type for q in group)))


if __name__ == "__main__":
    main()
