"""Trains ResNet18 with MReLU and saves checkpoints, then loads it and classifies five images.

    python examples/train_resnet18.py
    python examples/train_resnet18.py --data cifar10 --recipe modern --width 1 --epochs 100 \\
        --out runs/resnet18-cifar10

After an interruption, the same command resumes from the last checkpoint.
"""

from typing import Annotated

import tyro

from jaxacts.experiments.training import RunSettings, prepare_process, runs

DEFAULTS = RunSettings(model="resnet18", width=0.125, epochs=5)


def main(
    settings: Annotated[RunSettings, tyro.conf.arg(name="")] = DEFAULTS, out: str = "runs/resnet18"
):
    prepare_process()
    runs.train(settings, out)

    model = runs.load_model(out)
    test = settings.load_data().test
    for logits, label in zip(model(test.images[:5]), test.labels, strict=False):
        print(f"predicted {model.class_names[logits.argmax()]}, actual {model.class_names[label]}")


if __name__ == "__main__":
    tyro.cli(main)
