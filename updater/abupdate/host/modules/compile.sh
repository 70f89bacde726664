#!/bin/bash
# compile.sh FOLDER: compiles the modules of FOLDER for the kernel in /linux, into /work/modules.
set -euo pipefail
folder=$1
# Debian's headers ask for type information, which needs pahole. The kernel loads a module without it.
make=(make -j "$(nproc)" M="$folder" CONFIG_DEBUG_INFO_BTF_MODULES=)

if [[ $folder == /work/* ]]; then # a vendor's, which may hold what was compiled for another kernel
    "${make[@]}" clean
    export KBUILD_EXTRA_SYMBOLS=/work/others
fi
"${make[@]}" modules

mkdir /work/modules
cp "$folder/Module.symvers" /work
cd "$folder"
while read -r object; do
    module=${object%.o}.ko
    aarch64-linux-gnu-strip --strip-debug -o "/work/modules/${module##*/}" "$module"
done <modules.order
