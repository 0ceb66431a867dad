#!/bin/sh
# Usage: gpu_check.sh DEVICE FOLDER. Builds in place without a network, then tests and times.
# The most telling steps come first, and each writes its results as it goes. With cold caches the
# limits add up to 500 seconds; a step that meets its limit is reported as cut short.
set -u
device=$1 out=$2 python=${PYTHON:-python3} status=0
"$python" -c "import torch; torch.zeros(1, device='$device')" || exit 1
mkdir -p "$out"
"$python" setup.py --quiet build_ext --inplace > "$out/build.txt" || exit 1

step() {
    name=$1 seconds=$2
    shift 2
    timeout --signal INT --kill-after 5 "$seconds" "$python" -u -m "$@" > "$out/$name.txt" 2>&1
    case $? in
        0) echo "$name: done" ;;
        124 | 137) echo "$name: cut short after $seconds s" && status=1 ;;
        *) echo "$name: FAILED" && status=1 ;;
    esac
    grep -E 'self-check| passed| failed|FAILED|^ERROR' "$out/$name.txt" | tail -n 20
}
bench() {
    label=$1 limit=$2
    shift 2
    step "$label" "$limit" fmkernels.bench --device "$device" --seconds 0.3 --json "$out/$label.json" "$@"
    "$python" -m fmkernels.bench --show "$out/$label.json" | tee "$out/$label.md"
}
# Each worker holds a CUDA context of its own.
tests="pytest --thorough --verbose --tb short --numprocesses auto --maxprocesses 6 --dist worksteal"
first="tests/test_noise.py tests/training/test_path_sample.py tests/test_devices.py"
first="$first tests/discrete/test_draws.py tests/one_step/test_attention.py"

step self-check 30 fmkernels
step first-tests 70 $tests -k 'triton or cuda' $first
bench against-eager 80 --preset gpu --no-compile
bench against-compiled 80 --shapes 16x16x128x128 --ops train guided-euler --dtypes bfloat16
step conformance 90 $tests -k 'triton and not targets' tests/kernels
step other-tests 150 $tests -k '(triton or cuda) and not targets' \
    $(printf ' --ignore %s' $first tests/kernels)
exit $status
