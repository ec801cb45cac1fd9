"""Write reproducible subsets of VOC2007 as image list files, for `--data.split`.

python scripts/voc_subsets.py VOC2007 OUTPUT_DIRECTORY
"""

import argparse
import random
from pathlib import Path


def read_split(root, name):
    return (root / "ImageSets" / "Main" / f"{name}.txt").read_text().split()


def make_subsets(trainval_ids, test_ids):
    """Return the image ids of each subset, by name."""
    rng = random.Random(0)
    # The DPMs were trained on all of trainval, so settings are tuned on a quarter of the test set.
    tuning_ids = [image_id for image_id in test_ids if int(image_id) % 4 == 0]
    held_out_ids = [image_id for image_id in test_ids if int(image_id) % 4]
    subsets = {
        "train": rng.sample(trainval_ids, 1500),
        "tune": rng.sample(tuning_ids, 500),
        "test": rng.sample(held_out_ids, 1500),
        "more": trainval_ids[:3500],
    }
    subsets["few"] = subsets["train"][:300]
    shuffled_ids = list(test_ids)
    rng.shuffle(shuffled_ids)
    for name, count in (("400", 400), ("half", len(test_ids) // 2)):
        subsets[f"fit_{name}"] = shuffled_ids[:count]
        subsets[f"rest_{name}"] = shuffled_ids[count:]
    return subsets


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("root", type=Path, help="the VOC2007 directory")
    parser.add_argument("output_directory", type=Path)
    options = parser.parse_args()
    subsets = make_subsets(read_split(options.root, "trainval"), read_split(options.root, "test"))
    options.output_directory.mkdir(parents=True, exist_ok=True)
    for name, image_ids in subsets.items():
        text = "".join(f"{image_id}\n" for image_id in sorted(image_ids))
        (options.output_directory / f"{name}.txt").write_text(text)


if __name__ == "__main__":
    main()
