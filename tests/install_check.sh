#!/bin/sh
# Usage: install_check.sh TORCH WHEEL. Installs the committed tree in each way that a user might, and
# runs the README's example outside it.
set -eu
root=$(git rev-parse --show-toplevel) wheel=$(realpath "$2")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$root" checkout
python -m venv environment
environment/bin/pip install --quiet "$1" build
environment/bin/python -m build --sdist --outdir dist checkout > build.log
awk '/^```python/ { copying = 1; next } copying && /^```/ { exit } copying' checkout/README.md > example.py

for source in ./checkout dist/*.tar.gz "$wheel" "git+file://$root"; do
    echo "$source"
    environment/bin/pip install --quiet --no-cache-dir "$source"
    environment/bin/python -m fmkernels
    environment/bin/python example.py
    environment/bin/python -m fmkernels.bench --shapes 8x8 --ops euler --no-compile --seconds 0 > /dev/null 2>&1
    environment/bin/pip uninstall --quiet --yes fmkernels
done
