#!/bin/bash
# compile.sh TARGET FOLDER [SOURCE]: compiles Debian's U-Boot for TARGET, and tryboot.efi, into FOLDER.
# SOURCE is a folder with its source package. Without it, as under plain mkosi, today's is fetched.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
target=$1
source=${3:+$(realpath "$3")}
mkdir -p "$2"
output=$(realpath "$2")
work=$(mktemp -d "$output/work.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"
# Constant, so that the same source gives the same bytes, and devices have nothing to write.
export SOURCE_DATE_EPOCH=1767225600 CROSS_COMPILE=aarch64-linux-gnu-

if [[ -z $source ]]; then
    source=$work
    mkdir -p lists/partial
    apt=(/usr/bin/apt-get -qq -o APT::Sandbox::User=root -o Dir::State::Lists="$work/lists"
         -o Dir::State::Status=/dev/null -o Dir::Cache="$work" -o Acquire::Check-Valid-Until=false)
    # shellcheck disable=SC2016 # apt expands the fields
    "${apt[@]}" indextargets --no-release-info --format '$(REPO_URI) $(RELEASE)' 'Component: main' | sort -u |
        sed -n 's|^\(.* trixie\(-security\)\?\)$|deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] \1 main|p' \
            >sources.list
    apt+=(-o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts=-)
    "${apt[@]}" update --error-on=any
    "${apt[@]}" source --download-only u-boot
fi
dpkg-source --extract --no-copy "$source"/u-boot_*.dsc u-boot
cd u-boot
printf 'Package: u-boot\nVersion: %s\n' "$(dpkg-parsechangelog --show-field Version)" >"$output/control"
cp debian/copyright "$output"
for change in "$here"/*.patch; do
    patch --strip=1 --forward --fuzz=0 --input="$change" ||
        { echo "abupdate: this U-Boot does not take ${change##*/}; upgrade abupdate" && exit 1; }
done

tee -a board/raspberrypi/rpi/rpi.env <"$here/abupdate.env" >>board/emulation/qemu-arm/qemu-arm.env
make "${target}_defconfig"
scripts/kconfig/merge_config.sh -m .config "$here/abupdate.config"
make olddefconfig
# Kconfig drops, in silence, a setting whose conditions are not met.
while read -r line; do
    case $line in
    CONFIG_*=n) ! grep -q "^${line%n}" .config ;;
    CONFIG_*) grep -qxF "$line" .config ;;
    esac || { echo "abupdate: U-Boot did not take the setting $line" && exit 1; }
done <"$here/abupdate.config"
make -j "$(nproc)" u-boot.bin
cp u-boot.bin "$output"

"${CROSS_COMPILE}gcc" -Os -Wall -Wextra -Werror -ffreestanding -fshort-wchar -fpie -fno-stack-protector \
    -mgeneral-regs-only -mstrict-align -mbranch-protection=none -nostdlib -static \
    -Wl,--build-id=none,-T,"$here/tryboot.lds" -o tryboot.elf "$here/tryboot.c"
"${CROSS_COMPILE}objcopy" --strip-all -j .text -O pei-aarch64-little --subsystem=10 tryboot.elf "$output/tryboot.efi"
