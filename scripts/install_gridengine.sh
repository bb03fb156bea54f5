#!/usr/bin/env bash
# Puts the programs of Debian's Grid Engine in /usr/lib/gridengine, for with_gridengine.py. Needs root and libjemalloc2.
# Installing the packages would start a mail server, and a master that has no authentication.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
apt-get download -qq -o APT::Sandbox::User=root gridengine-{common,client,master,exec}
for package in *.deb; do dpkg --extract "$package" unpacked; done
cp -a unpacked/usr/lib/gridengine /usr/lib/
cp -a unpacked/usr/share/gridengine /usr/share/
