#!/bin/sh
# environment.sh FOLDER PYTHON PIP_ARGUMENTS...: make a virtual environment and install into it.
set -eu
folder=$1 python=$2
shift 2
[ -x "$folder/bin/python" ] || "$python" -m venv "$folder"
"$folder/bin/python" -m pip --version >/dev/null 2>&1 || "$folder/bin/python" -m ensurepip >/dev/null
# uv is many times faster, but only pip reads pip's settings for a mirror.
{ "$folder/bin/python" -m pip install --quiet uv 2>/dev/null &&
    "$folder/bin/uv" pip install --quiet --compile-bytecode --python "$folder/bin/python" "$@"; } ||
    "$folder/bin/python" -m pip install --quiet "$@"
