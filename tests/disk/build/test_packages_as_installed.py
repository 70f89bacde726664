"""What the build does to the units and the keys that packages bring."""

import hashlib
import subprocess

from abupdate.build.project import public_files
from abupdate.build.steps import private_keys, systemd
from abupdate.build.steps.packaged import Packaged
from trees import put

UNITS = "usr/lib/systemd/system"
UNIT = "[Service]\nExecStart=true\n[Install]\nWantedBy=multi-user.target\n"


def install(tree, package, files):
    sums = [
        f"{hashlib.md5(put(tree, name, text).read_bytes()).hexdigest()}  {name}\n" for name, text in files
    ]
    put(tree, f"var/lib/dpkg/info/{package}.md5sums", "".join(sums))


def test_debians_units_stay_as_they_are_and_the_projects_are_enabled(tmp_path):
    def systemctl(*words):
        subprocess.run(["systemctl", f"--root={tmp_path}", *words], check=True, capture_output=True)

    debian = ["main", "optional", "wanted", "unwanted", "preset", "replaced", "extended"]
    install(tmp_path, "server", [(f"{UNITS}/{name}.service", UNIT) for name in debian])
    install(tmp_path, "archiver", [(f"{UNITS}/wal@.service", "[Install]\nWantedBy=db@%i.service\n")])
    install(tmp_path, "desktop", [("usr/lib/systemd/user/agent.service", UNIT)])
    install(tmp_path, "own", [(f"{UNITS}/own.service", UNIT)])
    systemctl("enable", "main", "unwanted")
    put(tmp_path, f"{UNITS}/app.service", UNIT)
    put(tmp_path, "etc/systemd/system/replaced.service", UNIT)
    put(tmp_path, "etc/systemd/system/optional.service.d/nice.conf", "[Service]\nNice=5\n")
    put(tmp_path, "etc/systemd/system/extended.service.d/on.conf", "[Install]\nWantedBy=multi-user.target\n")
    put(tmp_path, f"{UNITS}-preset/50-app.preset", "enable preset.service\n")

    systemd.write_presets(tmp_path, Packaged(tmp_path, ["own"]))
    systemctl("enable", "wanted")  # as the project's mkosi.postinst would
    systemctl("disable", "unwanted")
    systemctl("preset-all")
    systemctl("--global", "preset-all")
    enabled = {path.stem for path in tmp_path.glob("etc/systemd/*/*.wants/*")}
    assert enabled == {"main", "wanted", "preset", "replaced", "extended", "app", "own"}


def test_a_key_that_a_package_has_made_is_left_to_the_device_unless_the_project_names_it(tmp_path):
    made = ["/etc/dropbear/dropbear_rsa_host_key", "/etc/ssl/private/ssl-cert-snakeoil.key"]
    kept = {"/etc/dropbear/dropbear_ed25519_host_key", "/etc/ssl/certs/other.pem"}
    for name in (*made, *kept, f"{made[0]}.pub", "/etc/ssl/certs/ssl-cert-snakeoil.pem"):
        put(tmp_path, name[1:], "x")
    (tmp_path / "etc/ssl/certs/1234abcd.0").symlink_to("ssl-cert-snakeoil.pem")
    put(tmp_path, public_files.FILE, "/etc/dropbear/dropbear_ed25519_host_key")
    private_keys.remove_package_keys(tmp_path)
    assert (tmp_path / private_keys.PACKAGE_KEY_LIST).read_text().split() == made
    assert {f"/{p.relative_to(tmp_path)}" for p in tmp_path.glob("etc/**/*") if not p.is_dir()} == kept
