"""What Podman makes of a release's quadlets from one boot to the next."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import pytest

import containers
from abupdate.build.containers import quadlets, store, volumes
from abupdate.device.userdata import declared
from containers import layer, podman
from trees import put

pytestmark = pytest.mark.xdist_group("containers")

PROFILE = Path(__file__).parents[3] / "mkosi.profiles/containers/mkosi.extra"
# Only /var/lib/containers and /etc/containers/networks outlast it.
BOOT = """
tree=$1 card=$2
mkdir -p "$card/var" "$card/networks" /var/lib/containers
mount --bind "$card/var" /var/lib/containers
cp -a /etc/containers /run/etc
cp -a "$tree/etc/containers/containers.conf.d/." /run/etc
mkdir -p /run/etc/networks
mount --bind /run/etc /etc/containers
mount --bind "$card/networks" /etc/containers/networks
export CONTAINERS_CONF_OVERRIDE=/run/etc/50-abupdate.conf CONTAINERS_STORAGE_CONF=/run/storage.conf
sed "s|/usr/lib/containers|$tree&|" "$tree/usr/share/containers/storage.conf" >/run/storage.conf
"$tree/usr/lib/abupdate/restore-volumes" >&2
"""


@pytest.fixture
def release(tmp_path):
    def build(units, members=(), **config):
        shutil.rmtree(tree := tmp_path / "tree", ignore_errors=True)
        shutil.copytree(PROFILE, tree)
        containers.oci_folder(tmp_path / "image", layer(("file", b"", {}), *members), **config)
        for name, text in units.items():
            put(tree, f"{quadlets.FOLDERS[0]}/{name}", f"[{Path(name).suffix[1:].title()}]\n{text}\n")
        store.install(tree, tmp_path, tmp_path)
        return tree

    return build


def generated(tree):
    (units := tree.with_name("units")).mkdir(exist_ok=True)
    folders = ":".join(str(tree / folder) for folder in quadlets.FOLDERS)
    podman(
        tree.parent, 'QUADLET_UNIT_DIRS="$1" /usr/libexec/podman/quadlet -no-kmsg-log "$2"', folders, units
    )
    return units


def boot(tree, services, script):
    """Runs the services' commands as systemd would. A container is only created, since it is for arm64."""
    units, lines = generated(tree), []
    for name in services:
        text = (units / f"{name}.service").read_text().replace("%N", name)
        lines.append("KEEP_OWNER=")
        lines += [f"[ ! -e {file} ] || . {file}" for file in re.findall("(?m)^EnvironmentFile=-(.*)", text)]
        command = re.search("(?m)^ExecStart=(.*)", text)[1].replace(" run ", " create ")
        command = re.sub(r" (-d|--cidfile=\S+|--cgroups=\S+|--sdnotify=\S+)(?= )", "", command)
        lines.append(f"{command} >&2")
    return podman(tree.parent, "\n".join([BOOT, *lines, script]), tree, tree.with_name("card"))


def test_networks_follow_the_release(release, tmp_path):
    # As earlier releases have left them, or an owner.
    create = 'podman --network-config-dir "$1" network create --subnet'
    earlier = f"{create} 10.71.0.0/24 named; {create} 10.72.0.0/24 systemd-gone; {create} 10.79.0.0/24 owners"
    podman(tmp_path, earlier, tmp_path / "card/networks")
    show = "podman network ls --format '{{.Name}} {{range .Subnets}}{{.Subnet}}{{end}}'"
    for first, second in ((72, 71), (71, 72)):
        tree = release(
            {
                "a.network": f"NetworkName=named\nSubnet=10.{first}.0.0/24",
                "b.network": f"Subnet=10.{second}.0.0/24",
                "app.container": "Image=oci:image\nNetwork=named",
            }
        )
        found = dict(line.split() for line in boot(tree, ["a-network", "b-network"], show).splitlines())
        del found["podman"]
        assert found == {
            "named": f"10.{first}.0.0/24",
            "systemd-b": f"10.{second}.0.0/24",
            "owners": "10.79.0.0/24",
        }
    assert "After=a-network.service" in (tmp_path / "units/app.service").read_text()


def test_volumes_keep_their_options_and_their_owners(release):
    units = {"disk.volume": "Device=tmpfs\nType=tmpfs\nOptions=size=1m\nUser=70", "plain.volume": "Label=a=b"}
    tree, services = release(units), ["disk-volume", "plain-volume"]
    folders = f"{volumes.FOLDER}/systemd-plain/_data {volumes.FOLDER}/bare/_data"
    show = "podman volume inspect systemd-disk systemd-plain"
    first = json.loads(boot(tree, services, f"podman volume create bare >&2; chown 71:72 {folders}; {show}"))
    script = f"podman volume create --ignore bare >&2; stat -c %u:%g {folders}; {show}"
    *owners, shown = boot(tree, services, script).split("\n", 2)
    disk, plain = json.loads(shown)
    assert (disk["Options"], disk["Options"]["device"]) == (first[0]["Options"], "tmpfs")
    assert (plain["Labels"], owners) == ({"a": "b"}, ["71:72", "71:72"])


def test_an_unmapped_volume_lasts_and_falls_back(release, tmp_path):
    units = {"db.container": "Image=oci:image\nNetwork=none\nVolume=own:/mapped\nVolume=/anonymous"}
    config = {"Cmd": ["/file"], "Volumes": {"/data/": {}, "/mapped": {}, "/tmp": {}}}
    script = """podman inspect systemd-db -f '{{range .Mounts}}{{println .Destination .Source}}{{end}}' |
        while read -r target source; do [ -z "$target" ] || echo "$target" >>"$source/starts"; done"""
    for version in "12":
        boot(tree := release(units, Labels={"version": version}, **config), ["db"], script)
    kept = {path.parents[1].name: path.read_text() for path in tmp_path.glob("card/var/**/_data/starts")}
    assert kept.pop("own") == "/mapped\n" * 2
    assert sorted(kept.values()) == ["/anonymous\n" * 2, "/data\n" * 2]
    assert [f"/{folder}" for folder in declared.read(tree)] == [
        f"{volumes.FOLDER}/{name}" for name in sorted(kept)
    ]


def test_a_device_node_outside_dev_is_made_by_podman(release, capsys):
    nodes = [
        ("jail/dev/null", b"", {"type": tarfile.CHRTYPE, "devmajor": 1, "devminor": 3}),
        ("jail/disk", b"", {"type": tarfile.BLKTYPE, "devmajor": 8, "devminor": 0}),
    ]
    tree = release({"app.container": "Image=oci:image\nNetwork=none"}, nodes, Cmd=["/file"])
    assert not [path for path in tree.rglob("*") if path.is_char_device() or path.is_block_device()]
    assert "/jail/disk is left out" in capsys.readouterr().err
    assert "/dev/null:/jail/dev/null" in boot(tree, ["app"], "podman inspect systemd-app")
