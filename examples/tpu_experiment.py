"""Trains ResNet18 with ReLU, BReLU and MReLU on a Cloud TPU, with checkpoints in a bucket.

It has run on CPUs with a local directory, and not on a TPU or with a bucket.

1. Create a Spot TPU (v5litepod-8 is one VM, v5litepod-32 a pod):

    gcloud compute tpus tpu-vm create jaxacts --zone=$ZONE --spot \\
        --accelerator-type=v5litepod-8 --version=v2-alpha-tpuv5-lite

2. Upload the committed files, which exclude .venv and runs, and install them on every VM:

    git archive --prefix=jaxacts/ --output=/tmp/jaxacts.tar.gz HEAD
    gcloud compute tpus tpu-vm scp /tmp/jaxacts.tar.gz jaxacts: --zone=$ZONE --worker=all
    gcloud compute tpus tpu-vm ssh jaxacts --zone=$ZONE --worker=all --command='
        tar -xzf jaxacts.tar.gz && cd jaxacts &&
        python3 -m pip install uv && python3 -m uv venv --python 3.15 ~/env &&
        python3 -m uv pip install --python ~/env ".[train]" "jax[tpu]"'

3. Run the same command on every VM. JAX detects the hosts of a pod.

    gcloud compute tpus tpu-vm ssh jaxacts --zone=$ZONE --worker=all --command='
        JAX_COMPILATION_CACHE_DIR=gs://BUCKET/xla \\
        ~/env/bin/python jaxacts/examples/tpu_experiment.py --out gs://BUCKET/experiment'

A preempted Spot VM cannot be restarted. Delete it, and repeat all three steps with a TPU of any
size. Finished runs are skipped, and the unfinished one resumes from its last checkpoint.

    gcloud compute tpus tpu-vm delete jaxacts --zone=$ZONE

To test the script on a CPU:

    python examples/tpu_experiment.py --out runs/trial --data digits --width 0.125 --epochs 2
"""

import dataclasses
from typing import Annotated

import jax
import tyro

from jaxacts.experiments.training import Experiment, RunSettings, prepare_process, runs

DEFAULTS = Experiment(model="resnet18", data="cifar10", recipe="modern", epochs=100, batch_size=512)


def main(
    out: str,
    experiment: Annotated[Experiment, tyro.conf.arg(name="")] = DEFAULTS,
    activations: tuple[str, ...] = ("relu", "brelu", "mrelu"),
):
    prepare_process()
    accuracies = {}
    for activation in activations:
        settings = RunSettings(**dataclasses.asdict(experiment), activation=activation)
        accuracies[activation] = (
            runs.train(settings, f"{out}/{activation}").history[-1].test_accuracy
        )

    if jax.process_index() == 0:
        for activation, accuracy in accuracies.items():
            print(f"{activation}: {accuracy:.2%}")


if __name__ == "__main__":
    tyro.cli(main)
