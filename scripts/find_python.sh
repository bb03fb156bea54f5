#!/bin/sh
# find_python.sh VERSION: print the path of such a Python. If there is none, micromamba gets one.
set -eu
for candidate in "python$1" "${PYENV_ROOT:-$HOME/.pyenv}"/versions/"$1".*/bin/python ".venv-python$1/bin/python"; do
    "$candidate" -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null && exit
done
micromamba create -q -y -p "$PWD/.venv-python$1" -c conda-forge "python=$1" >&2
echo "$PWD/.venv-python$1/bin/python"
