"""`msgen prepare` and `msgen train`."""

import argparse

from ..data.prepare import Split, prepare_annotations, prepare_shapes
from .terminal import printable


def prepare(args: argparse.Namespace) -> None:
    from ..data.published import Source, detect_format, prepare_published  # this waits for datasets

    split, paths = Split(args.validation, args.test, args.validation_ids, args.test_ids), args.annotations
    if args.shapes is not None:
        counts = prepare_shapes(args.shapes, args.output, split, args.seed)
    elif len(paths) > 1 or detect_format(paths[0]) is not None:
        source = Source(paths, args.images, args.questions, args.scene_graphs, args.boxes, args.config, args.unbalanced)
        counts = prepare_published(source, args.output, split, args.split, not args.without_photos)
    elif args.split or args.without_photos:
        raise ValueError("--split and --without_photos are not for box annotations")
    else:
        counts = prepare_annotations(
            paths[0], args.output, split, args.images, args.seed, args.min_area, not args.partial_labels
        )
    for name, count in counts.items():
        print(printable(f"{name}: {count}"))


def train(args: argparse.Namespace) -> None:
    from ..training import main  # only training waits for datasets and Trainer

    main(args.flags)
