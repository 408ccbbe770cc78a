#!/bin/sh
# Makes the runs behind docs/results.md that the results directory lacks. Run it from the root.
# DATA is a directory that holds cifar10, with the original pixels, and kjv.txt (see transformers.sh).
#
# The plan for CIFAR-10, fixed before the runs. No run stops early, and no seeds are added.
# 1. ReLU and MReLU each try the same five recipes, on one seed and on validation data. The runs are
#    ten epochs of 10,000 small images, so that ResNet18 overfits.
# 2. Each network takes the recipe with the best mean of the two. It is scored once on the test
#    split after one epoch of all 50,000 images at 32×32: five seeds, with the frozen control.
# 3. That is repeated with three epochs and three seeds. The frozen control joined this step after
#    ResNet18's other results were known.
set -eu
data=${1:?usage: results/remake.sh DATA [OUT]}
out=${2:-results}

compare() { # DIRECTORY OPTION...
    directory=$1
    shift
    jaxacts compare --data "$data/cifar10" --activations relu,mrelu --width 0.125 \
        --out "$out/$directory" "$@"
}
tune() { # DIRECTORY WEIGHT_DECAY OPTION...
    directory=$1 decay=$2
    shift 2
    compare "$directory" "$@" --weight-decay "$decay" --image-size 16 --train-size 15000 --validation-fraction 0.3333 --epochs 10 \
        --score validation --seeds 1 --first-seed 100
}
try_recipes() { # MODEL LEARNING_RATE OTHER_LEARNING_RATE
    tune "recipe-$1-adamw" 0.05 --model "$1" --learning-rate "$2" --optimizer adamw
    tune "recipe-$1-decay" 0.25 --model "$1" --learning-rate "$2" --optimizer adamw
    tune "recipe-$1-smoothing" 0.05 --model "$1" --learning-rate "$2" --optimizer adamw --label-smoothing 0.1
    tune "recipe-$1-muon" 0.05 --model "$1" --learning-rate "$2" --optimizer muon
    tune "recipe-$1-muon2" 0.05 --model "$1" --learning-rate "$3" --optimizer muon
}

try_recipes nin 0.006 0.018
try_recipes resnet18 0.024 0.008

nin="--model nin --optimizer muon --learning-rate 0.018"
resnet="--model resnet18 --optimizer adamw --learning-rate 0.024 --weight-decay 0.25"
compare resnet18-long $resnet --epochs 3 --seeds 3 --frozen-control
compare resnet18-cifar10 $resnet --epochs 1 --seeds 5 --frozen-control
compare nin-long $nin --epochs 3 --seeds 3 --frozen-control
compare nin-cifar10 $nin --epochs 1 --seeds 5 --frozen-control

"$(dirname "$0")/transformers.sh" "$data" "$out"
python -m results.replacement --out "$out"
for model in resnet18 distilgpt2; do
    python -m results.finetuning $model --data "$data/cifar10" --out "$out"
done
for network in rnn cnn; do
    for depth in 4 12 36; do
        python -m results.depth $network $depth --data "$data/cifar10" --out "$out"
    done
done
