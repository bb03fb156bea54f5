#!/bin/sh
# windows_environment.sh FOLDER VERSION UV_ARGUMENTS...: make a Windows CPython for Wine, and install Windows wheels in it.
# Needs wine, micromamba, and uv in $UV or on the path.
set -eu
folder=$(realpath -m "$1") version=$2
shift 2
if [ ! -e "$folder/python/python.exe" ]; then
    micromamba create -q -y -p "$folder/python" --platform win-64 -c conda-forge "python=$version" >/dev/null
fi
rm -rf "$folder/python/lib"  # It hides Lib, where case does not count.
rm -f "$folder/python/DLLs/_wmi.pyd"  # It crashes Wine 8, and `platform` does without it.
"${UV:-uv}" pip install --quiet --target "$folder/python/Lib/site-packages" \
    --python-platform x86_64-pc-windows-msvc --python-version "$version" "$@"
