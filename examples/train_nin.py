"""Trains Network in Network with MReLU, in memory, and prints the first activation's parameters.

    python examples/train_nin.py
    python examples/train_nin.py --data cifar10 --epochs 5

It accepts every option of `jaxacts train` except --out.
"""

import tyro

from jaxacts.experiments.training import Activation, RunSettings, Trainer, prepare_process

settings = tyro.cli(RunSettings, default=RunSettings(model="nin", width=0.25, epochs=15))
prepare_process()

activation = Activation.parse(settings.activation)
dataset = settings.load_data()
model = settings.build_model(activation, dataset.num_classes)  # Or a custom Linen model.

trainer = Trainer(model, dataset, settings, activation=activation)
for state, metrics in trainer.epochs(trainer.start(settings.seed)):
    print(f"epoch {metrics.epoch}: test accuracy {metrics.test_accuracy:.1%}")
    first_activation_params = state.variables["params"].get("act1", {})

for name, value in first_activation_params.items():
    print(name, value.round(2))
