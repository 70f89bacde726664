"""Each verb and route in a guest, on a new card and on a large, old one; and the maker's commands."""

import json
import os
import shlex
import shutil
import tarfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from abupdate import progress
from abupdate.build.mkosi import workspace
from abupdate.host import tools
from abupdate.process import Argument, run
from abupdate.vm import Machine, prepare_disk
from abupdate.vm.machine import SERVER
from abupdate.vm.server import RangeHandler
from benchmark import meter, trees
from benchmark.meter import Figures
from benchmark.ours import CHECKOUT

Results = dict[str, dict[str, Figures]]  # by step, and then by card and updater

CARDS = {"New card": 0, "Large card": 100_000}  # with the files that each adds to the appliance
_WEB = f"http://{SERVER}/site"
_SETTINGS = "/etc/abupdate/abupdate.conf"
_INSTALLED = "/usr/lib/python3/dist-packages/abupdate"
_NEW, _OTHER = "", ", other"
_EMPTY_CACHE = "sync; echo 3 >/proc/sys/vm/drop_caches"
_LOAD_PROGRAMS = (
    "abupdate status; python3 -Ic 'import abupdate.service.install, abupdate.release.delta, abupdate.net.web'"
)

# A step is a title and a line of shell. Without a title, it only prepares for the next.
_Steps = list[tuple[str, str]]


def _verbs(*commands: str) -> _Steps:
    return [(f"`{command}`", f"abupdate {command}") for command in commands]


def _routes(*requests: str) -> _Steps:
    return [
        (f"`{' '.join(line.split()[:2])}`", f"python3 -IS /run/bench/request.py {line}") for line in requests
    ]


def _unseen(steps: _Steps) -> _Steps:
    return [("", line) for _, line in steps]


_APPLY, _RETRY = f"abupdate apply {_WEB}/delta.abu", """POST /install '{"retry": true}'"""
# Each leaves the card as it found it. To save time, the other updater takes only these on the large card.
_COMPARED: list[_Steps] = [
    [
        ("", f"{_EMPTY_CACHE}; {_LOAD_PROGRAMS}"),
        ("`apply` of a changed line", _APPLY),
        *_verbs("reject"),
        ("`apply --retry`, which only arms it", f"{_APPLY} --retry"),
        *_verbs("cancel"),
    ],
]
# The other updater may lack these.
_RECENT: _Steps = [("`support`", "abupdate support -o /run/bench/support.tar.gz")]
_OTHERS: list[_Steps] = [
    _RECENT,
    _verbs("verify"),
    [*_verbs("run -- touch /usr/new"), *_unseen(_verbs("cancel"))],
    [
        ("", _EMPTY_CACHE),
        ("`apply` of that line, with no program in memory", _APPLY),
        ("", "abupdate cancel"),
    ],
    [("`apply` of that line, by Range", f"abupdate apply {_WEB}/full.abu"), ("", "abupdate cancel")],
    _verbs(
        "status", "history", "check", "hold 0", "etc", "data", "factory-reset --yes", "factory-reset --cancel"
    ),
    [
        ("", f"echo ReportTo=http://{SERVER}/reports >>{_SETTINGS}"),
        *_verbs("report"),
        ("", f"sed -i /^ReportTo/d {_SETTINGS}"),
    ],
    [
        ("`GET /openapi.json`, which starts the API", _routes("GET /openapi.json")[0][1]),
        *_routes("GET /status", "GET /history", "GET /events", "PUT /hold", "DELETE /hold", "PUT /report"),
        *_routes("POST /check", "POST /download", "POST /install", "POST /reject"),
        *_unseen(_routes(_RETRY)),
        *_routes("POST /cancel", "PUT /bundle /run/bench/delta.abu"),
        *_unseen(_routes("POST /cancel")),
    ],
]
# Each starts from the same saved moment of a trial.
_IN_TRIAL: list[_Steps] = [
    _verbs("commit", "rollback"),
    [*_unseen(_routes("GET /openapi.json")), *_routes("POST /commit", "POST /rollback", "POST /reboot")],
]
# As many events and rejections as a device keeps.
_AGE = """
from abupdate.device.record import history, state, this_boot
from abupdate.service.access import Access
with Access(this_boot.ThisBoot()).changing("bench") as device:
    for number in range(100):
        history.record(device.state, history.Event.FAILED, device.running, why := "a health check failed")
        device.state.rejected.append(state.Failure(f"0.{number}", f"{number:064}", why))
"""


class _Handler(RangeHandler):
    def do_PUT(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(204)
        self.end_headers()


def _on_host(folder: Path, *arguments: Argument) -> Figures:
    start, used = time.perf_counter(), meter.cpu_of_children()
    run("env", "--chdir", folder, CHECKOUT / "ci/abupdate", *arguments, environment=os.environ)
    return {"seconds": time.perf_counter() - start, "cpu": meter.cpu_of_children() - used}


def _make(key: Path, files: int, folder: Path) -> None:
    """Builds and publishes two releases, which differ in one line, and notes how long that took."""
    (page := folder / "extra/usr/share/hello/index.html").parent.mkdir(parents=True)
    trees.many_files(folder / "extra", changed=False, count=files)
    build: list[Argument] = ["build", "--key", key, "--extra-tree", folder / "extra"]
    build += [f"--size=system={4 + files // 40_000}G"]
    publish: list[Argument] = ["publish", "--to=site", "--channel=stable", "--key", key]
    times = {}
    for version, options, how in ((1, [], ""), (2, ["--no-image"], ", after a changed line")):
        page.write_text(f"Hello {version}\n")
        name = " ".join(["build", *options])
        times[f"`{name}`{how}"] = _on_host(folder, *build, f"--version={version}", *options)
        times[f"`publish`{how}"] = _on_host(folder, *publish, f"mkosi.output/appliance_{version}.abu")
    shutil.rmtree(folder / "extra")
    (folder / "times.json").write_text(json.dumps(times))


def _site(made: Path, work: Path, updaters: dict[str, Path]) -> Path:
    """The channel, and what the guest needs in /run/bench."""
    shutil.copytree(made / "site", site := work / "site", copy_function=os.link)
    for name, file in zip(
        ("delta", "full"), sorted(site.glob("appliance_2_*"), key=os.path.getsize), strict=True
    ):
        os.link(file, site / f"{name}.abu")
    with tarfile.open(site / "bench.tar", "w") as archive:
        archive.add(site / "delta.abu", "delta.abu")
        archive.add(Path(__file__).with_name("request.py"), "request.py")
        for number, checkout in enumerate(updaters.values()):
            copy = shutil.copytree(checkout / "updater/abupdate", work / str(number))
            for name in ("build", "encode", "factory", "fleet", "host", "pi", "publish", "remote", "vm"):
                shutil.rmtree(copy / name, ignore_errors=True)  # as in an image
            compiler = ["python3", "-I", "-m", "compileall", "-q", "--invalidation-mode=checked-hash"]
            run(*tools.ensure().command(*compiler, copy))
            archive.add(copy, str(number))
    return site


def _connect(device: Machine, site: Path) -> None:
    device.server.RequestHandlerClass = _Handler
    device.offer(site)


def _equip(device: Machine, site: Path) -> None:
    fetch = "import sys, urllib.request; sys.stdout.buffer.write(urllib.request.urlopen(sys.argv[1]).read())"
    device.shell(
        f"""set -e
        mkdir /run/bench
        python3 -Ic {shlex.quote(fetch)} {device.url(site)}/bench.tar | tar -x -C /run/bench
        {{ cat /usr/lib/abupdate/abupdate.conf; echo AllowRun=yes; }} >/run/bench/abupdate.conf
        mount --bind /run/bench/abupdate.conf /usr/lib/abupdate/abupdate.conf
        mount --bind /run/bench/0 {_INSTALLED}"""
    )


def _counters(device: Machine) -> Figures:
    """The emulated core's time on a real one, which a busy host hardly changes; and the bytes read."""
    qemu = device.link.powered()
    thread = qemu.execute("query-cpus-fast")[0]["thread-id"]
    return {
        "cpu": int(Path(f"/proc/{thread}/task/{thread}/schedstat").read_text().split()[0]) / 1e9,
        "read": sum(drive["stats"]["rd_bytes"] for drive in qemu.execute("query-blockstats")),
        "seconds": time.perf_counter(),
    }


def _take(device: Machine, updater: int, steps: _Steps) -> Iterator[tuple[str, Figures]]:
    device.shell(
        f"set -e; systemctl stop abupdate-api; umount --lazy {_INSTALLED}; "
        f"mount --bind /run/bench/{updater} {_INSTALLED}"
    )
    for title, line in steps:
        before = _counters(device)
        device.shell(line)
        if title:
            figures = {name: value - before[name] for name, value in _counters(device).items()}
            progress.say(f"{title}: {figures['cpu']:.2f} s, {progress.format_size(int(figures['read']))}")
            yield title, figures


def _in_guest(
    made: Path, work: Path, updaters: dict[str, Path], runs: int, *, is_large: bool
) -> Iterator[tuple[str, str, Figures]]:
    """The updaters take turns."""

    def turns(groups: list[_Steps]) -> Iterator[tuple[int, str, _Steps]]:
        for steps in groups * runs:
            is_shared = steps in _COMPARED if is_large else steps != _RECENT
            names = [name for name in updaters if name == _NEW or is_shared]
            yield from ((number, name, steps) for number, name in enumerate(names))

    site = _site(made, work, updaters)
    with Machine(
        prepare_disk(made / "mkosi.output/appliance_1.img", work / "card.img"), work / "vm"
    ) as device:
        _connect(device, site)
        device.boot()
        _equip(device, site)
        device.shell(
            f"mkdir -p /etc/abupdate; printf '%s\\n' Channel={_WEB}/stable AutoCommit=no >{_SETTINGS}"
        )
        if is_large:
            device.run("python3", "-Ic", _AGE)
        for number, name, steps in turns(_COMPARED + _OTHERS):
            yield from ((title, name, figures) for title, figures in _take(device, number, steps))
        device.shell(f"sed -i /^Channel/d {_SETTINGS} && {_APPLY}")
        device.reboot(settle=False)
        device.wait_for_verdict()
        _equip(device, site)
        trial = device.save(work / "trial.img")
    for turn, (number, name, steps) in enumerate(turns(_IN_TRIAL)):
        with Machine(trial, work / f"trial-{turn}") as device:
            device.resume()
            device.run("abupdate", "status")  # QEMU has to translate all code anew
            yield from ((title, name, figures) for title, figures in _take(device, number, steps))


def _at_desk(made: Path, work: Path) -> dict[str, Figures]:
    run("cp", "--sparse=always", made / "mkosi.output/appliance_1.img", work / "flashed.img")
    provisioning = _on_host(work, "provision", "--disk=flashed.img", "--id=shop-1")
    return {**json.loads((made / "times.json").read_text()), "`provision`": provisioning}


def measure(work: Path, key: Path, runs: int, other: Path | None) -> Results:
    """`other` is a checkout whose updater runs in the same guest."""
    updaters, taken = (
        {_NEW: CHECKOUT, **({_OTHER: other} if other else {})},
        dict[tuple[str, str], list[Figures]](),
    )
    for card, files in CARDS.items():
        progress.say(card)
        made = trees.kept(f"verbs-{files}", partial(_make, key, files), key, *workspace.sources())
        (folder := work / str(files)).mkdir()
        for title, name, figures in _in_guest(made, folder, updaters, runs, is_large=bool(files)):
            taken.setdefault((title, card + name), []).append(figures)
        taken |= {(f"On the host: {t}", card): [figures] for t, figures in _at_desk(made, folder).items()}
        shutil.rmtree(folder)
    results: Results = {}
    for (title, column), figures_of_runs in taken.items():
        results.setdefault(title, {})[column] = meter.median(figures_of_runs)
    return results


def table(results: Results) -> Iterator[str]:
    columns = list(dict.fromkeys(column for row in results.values() for column in row))
    yield "| CPU time | " + " | ".join(columns) + " |"
    yield "|---|" + "--:|" * len(columns)
    for title, row in results.items():
        yield (
            f"| {title} | " + " | ".join(f"{row[c]['cpu']:.1f} s" if c in row else "" for c in columns) + " |"
        )
        if " line" in title and title.startswith("`apply`"):
            sizes = (progress.format_size(int(row[c]["read"])) if c in row else "" for c in columns)
            yield "| and what it reads | " + " | ".join(sizes) + " |"
