#!/bin/bash
# prepare.sh: unpacks the packages of Debian's kernel source and headers from /work into /linux, and compiles
# the programs that kbuild runs. Debian's own builds of those are for one architecture each.
set -euo pipefail
cd /work
for package in *.deb; do
    dpkg-deb --extract "$package" .
done
# A third of the source is the registers of AMD's graphics cards.
tar --extract --file usr/src/linux-source-*.tar.xz --use-compress-program 'xz -T0' --directory /linux \
    --strip-components 1 --no-same-owner \
    --exclude asic_reg --exclude 'arch/*/boot/dts' --exclude 'Documentation/*/*' --exclude tools/perf \
    --exclude tools/testing
headers=(/work/usr/src/linux-headers-*)

cd /linux
cp /work/usr/share/doc/linux-source-*/copyright debian-copyright
cp "${headers[0]}"/{.config,.kernelvariables} .
make olddefconfig
make -j "$(nproc)" prepare0
# Without Rust and pahole, Kconfig has dropped options here, and some of them change the kernel's structures.
# So this configuration only shows what an option brings with it. Modules are compiled against Debian's.
mv .config .config.here
rm -r include/config include/generated arch/arm64/include/generated
cp -r "${headers[0]}"/{.config,Module.symvers,arch,include} .
