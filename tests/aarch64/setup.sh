#!/bin/sh
# Builds an AArch64 Python that runs under qemu: setup.sh FOLDER PYTHON, on Debian or a relative of it.
# Packages are only unpacked into the folder, so this needs no root and installs nothing.
set -eu
mkdir -p "$1"
home=$(realpath "$1") python=$2 here=$(dirname "$0")

# unpack ARCHITECTURE FOLDER PACKAGE...: unpacks the packages and their dependencies.
unpack() {
    architecture=$1 target=$2 state=$home/apt/$1
    shift 2
    mkdir -p "$state/lists/partial" "$state/archives/partial" "$target"
    touch "$state/status"
    cat >"$state/apt.conf" <<CONF
APT::Architecture "$architecture";
#clear APT::Architectures;
#clear APT::Update::Post-Invoke;
APT::Architectures { "$architecture"; };
APT::Sandbox::User "$(id -un)";
Dir::State "$state";
Dir::State::status "$state/status";
Dir::Cache "$state";
CONF
    apt-get -qq -c "$state/apt.conf" update
    apt-get -qq -c "$state/apt.conf" install --download-only --no-install-recommends "$@"
    for package in "$state"/archives/*.deb; do dpkg-deb -x "$package" "$target"; done
}

unpack "$(dpkg --print-architecture)" "$home/qemu" qemu-user-static
unpack arm64 "$home/root" python3 libstdc++6
rm -r "$home/apt"

version=$(readlink "$home/root/usr/bin/python3" | sed s/python//)
"$python" -c "
import configparser
settings = configparser.ConfigParser()
settings.read('$here/../../setup.cfg')
print(settings['options']['install_requires'])
" >"$home/requirements.txt"
"$python" -m pip install --quiet --upgrade --only-binary=:all: --python-version "$version" \
    --platform manylinux2014_aarch64 --platform manylinux_2_27_aarch64 \
    --platform manylinux_2_28_aarch64 --target "$home/root/usr/lib/python3/dist-packages" \
    --requirement "$home/requirements.txt" hypothesis onnxruntime pillow pytest

# qemu passes on the host's /proc/cpuinfo, from which LLVM would learn nothing.
# processor NAME PART FEATURES: a root folder with the file that this processor would have.
processor() {
    mkdir -p "$home/$1/proc"
    ln -sfn ../root/lib "$home/$1/lib"
    ln -sfn ../root/usr "$home/$1/usr"
    printf 'processor\t: 0\nFeatures\t: %s\nCPU implementer\t: 0x41\nCPU part\t: %s\n' \
        "fp asimd crc32 $3" "$2" >"$home/$1/proc/cpuinfo"
}

processor cortex-a72 0xd08 ""
processor neoverse-n1 0xd0c "atomics asimddp"
processor neoverse-n2 0xd49 "atomics asimddp sve sve2 i8mm bf16"
cp "$here/python" "$home/python"
