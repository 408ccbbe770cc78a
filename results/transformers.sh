#!/bin/sh
# Makes the transformer runs behind docs/results.md that the results directory lacks.
# DATA is a directory with kjv.txt, from Debian's bible-kjv: bible -l 100000 Gen1:1-Rev22:21 > kjv.txt
#
# The plan, fixed before the runs. No run stops early.
# 1. Each activation selects a learning rate on one seed, and is scored on three others, all on
#    validation data. The grid surrounds GELU's best in a pilot on a further seed.
# 2. Options and frozen controls use the three scored seeds, at their activation's learning rate.
# 3. The fixed and the learnable activation with the lowest validation loss, and the latter's frozen
#    control, are scored once on the test split, with five new seeds. No seeds are added afterward.
# 4. Step 3 is repeated with a second size on a second corpus. The learnable activation and
#    its control also repeat it with three epochs, on three seeds.
set -eu
data=${1:?usage: results/transformers.sh DATA [OUT]}
out=${2:-results}

gpt() { # DIRECTORY OPTION...
    directory=$1
    shift
    jaxacts compare --model gpt --width 0.5 --depth 3 --context-length 64 --batch-size 16 \
        --train-size 36000 --epochs 1 --seeds 3 --out "$out/$directory" "$@"
}

gpt gpt-python --score validation --learning-rates 0.005,0.008,0.0125 --tuning-seeds 1 \
    --activations gelu,squared_relu,silu:gated=true,corrected,xielu,mrelu,continuous_mrelu

options=corrected:base=squared_relu,corrected:lr_scale=0.3,corrected:per_channel=true
options=$options,corrected:breakpoints=-2/-1/-0.5/0/0.5/1/2,corrected:base=silu:gated=true
gpt gpt-python --score validation --learning-rate 0.008 --activations $options
gpt gpt-python --score validation --learning-rate 0.008 \
    --activations xielu:lr_scale=0,continuous_mrelu:lr_scale=0
# 4 and 16 pieces, instead of 8.
gpt gpt-python --score validation --learning-rate 0.008 --activations \
    corrected:breakpoints=-1/0/1,corrected:breakpoints=-3.5/-3/-2.5/-2/-1.5/-1/-0.5/0/0.5/1/1.5/2/2.5/3/3.5
jumps=mrelu:jump_half_width=0.5,mrelu:jump_relative_half_width=0.5,mrelu:jump_relative_half_width=0.25
gpt gpt-python --score validation --learning-rate 0.0125 --activations $jumps,mrelu:lr_scale=0

confirm() { # DIRECTORY OPTION...
    gpt "$@" --first-seed 10 --seeds 5 --learning-rate 0.0125 --activations silu:gated=true
    gpt "$@" --first-seed 10 --seeds 5 --learning-rate 0.008 --frozen-control \
        --activations corrected:base=silu:gated=true
}
confirm gpt-python
confirm gpt-kjv --data "$data/kjv.txt" --width 0.75
gpt gpt-long --epochs 3 --first-seed 10 --learning-rate 0.008 --frozen-control \
    --activations corrected:base=silu:gated=true
