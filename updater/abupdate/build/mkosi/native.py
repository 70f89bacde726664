"""The host's own builds of the small programs that Debian's package scripts run hundreds of times.

Under emulation each start takes a tenth of a second. The base's script 05-native removes them again.
"""

import platform
import re
import shutil
from pathlib import Path

from abupdate.host.tools import Tools
from abupdate.process import output

_FOLDER = "usr/lib/abupdate-native"
# What these do is the same on every architecture.
_PROGRAMS = (
    *("basename", "cat", "chmod", "chown", "cp", "cut", "dirname", "find", "grep", "ln", "ls", "mkdir"),
    *("mktemp", "mv", "openssl", "readlink", "rm", "rmdir", "sed", "sort", "touch", "tr", "wc", "xargs"),
)


def lay_out(tools: Tools, skeleton: Path, sandbox: Path) -> None:
    """Fills a skeleton tree, and has apt in the sandbox look there first."""
    (folder := skeleton / _FOLDER).mkdir(parents=True)
    # The index of modules is made once a release has dropped those that it does not need.
    (folder / "depmod").symlink_to("/usr/bin/true")
    if platform.machine() == "x86_64":
        programs = [f"/usr/bin/{name}" for name in _PROGRAMS]
        for name in _PROGRAMS:
            shutil.copy(tools.tree / "usr/bin" / name, folder)
        (libraries := skeleton / "usr/lib/x86_64-linux-gnu").mkdir()
        for name in set(re.findall(r"=> \S+/(\S+)", output(*tools.command("ldd", *programs)))):
            shutil.copy(tools.tree / "usr/lib/x86_64-linux-gnu" / name, libraries)
        (skeleton / "usr/lib64").mkdir()
        shutil.copy(tools.tree / "usr/lib64/ld-linux-x86-64.so.2", skeleton / "usr/lib64")
        (skeleton / "lib64").symlink_to("usr/lib64")
    # No release has NumPy's tests, and compiling them takes longer than the rest of it.
    (skipped := skeleton / "usr/share/python3/bcep/abupdate").parent.mkdir(parents=True)
    skipped.write_text("re|-4.0|/usr/lib/python3/dist-packages/numpy|.*/tests/\n")
    for path in (skeleton, *skeleton.rglob("*")):
        if not path.is_symlink():
            path.chmod(0o755)  # whatever the umask
    (settings := sandbox / "etc/apt/apt.conf.d/native").parent.mkdir(parents=True, exist_ok=True)
    settings.write_text(f'DPkg::Path "/{_FOLDER}:/usr/sbin:/usr/bin";\n')
