#!/usr/bin/env bash
# Installs hpo as a user would, in a new environment outside the checkout, and runs every entry point there.
#
#   check.sh wheel    # From a wheel of the working tree.
#   check.sh git      # From a git URL of the last commit.
set -euo pipefail
project=$(realpath "$(dirname "$0")/../..") work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH PYTHONDONTWRITEBYTECODE
cd "$work"
"${PYTHON:-python3}" -m venv venv

case ${1:-} in
wheel)
    mkdir source  # A copy, so that nothing left from an earlier build gets in.
    git -C "$project" ls-files -z --cached --others --exclude-standard |
        tar -C "$project" --null --ignore-failed-read -T - -c | tar -x -C source
    venv/bin/pip wheel --quiet --no-deps ./source
    rm -r source
    location=file://$(realpath hpo-*.whl) ;;
git) location=git+file://localhost$project@$(git -C "$project" rev-parse HEAD) ;;  # Older pips need a host.
*) echo "Usage: $0 wheel|git" >&2; exit 2 ;;
esac

venv/bin/pip install --quiet --no-compile -c "$project/constraints.txt" "hpo[ragen] @ $location" pytest
mkdir -p tests/support
cp "$project/tests/install/entries.py" .
cp "$project"/tests/support/*.py tests/support
OMP_NUM_THREADS=1 venv/bin/python entries.py >log 2>&1 || { cat log; exit 1; }
tail -n 1 log
