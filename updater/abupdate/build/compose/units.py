"""A Compose service or network as a quadlet, and the plan by which a device prepares its start."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from abupdate import compose
from abupdate.build.compose.model import Model, Section
from abupdate.build.compose.mounts import Mount, Mounts
from abupdate.errors import Error

PROGRAM = "/usr/bin/python3 -I -m abupdate.compose"

# Keys that are an option of `podman run`. A list or a mapping gives one for each item.
_OPTIONS = {
    "annotations": "annotation",
    "cap_add": "cap-add",
    "cap_drop": "cap-drop",
    "cgroup": "cgroupns",
    "cpu_period": "cpu-period",
    "cpu_quota": "cpu-quota",
    "cpu_shares": "cpu-shares",
    "cpus": "cpus",
    "cpuset": "cpuset-cpus",
    "device_cgroup_rules": "device-cgroup-rule",
    "dns": "dns",
    "dns_opt": "dns-option",
    "dns_search": "dns-search",
    "expose": "expose",
    "group_add": "group-add",
    "hostname": "hostname",
    "init": "init",
    "labels": "label",
    "mac_address": "mac-address",
    "mem_limit": "memory",
    "mem_reservation": "memory-reservation",
    "memswap_limit": "memory-swap",
    "oom_score_adj": "oom-score-adj",
    "pids_limit": "pids-limit",
    "privileged": "privileged",
    "read_only": "read-only",
    "shm_size": "shm-size",
    "stdin_open": "interactive",
    "stop_signal": "stop-signal",
    "sysctls": "sysctl",
    "tty": "tty",
    "user": "user",
    "uts": "uts",
    "working_dir": "workdir",
}
_TRANSLATED = (
    *("build", "command", "configs", "container_name", "depends_on", "deploy", "devices", "entrypoint"),
    *("environment", "extra_hosts", "healthcheck", "image", "ipc", "links", "logging", "network_mode"),
    *("networks", "pid", "platform", "ports", "restart", "secrets", "security_opt", "stop_grace_period"),
    *("tmpfs", "ulimits", "volumes"),
)
_FOR_THE_LAPTOP = ("attach", "develop", "profiles", "pull_policy")
_WAYS_OUT = {
    "volumes_from": "Name the volumes in each service.",
    "scale": "Write a service for each copy.",
    "domainname": "Write the whole name as its hostname.",
    "external_links": "Put both services on one network.",
}
_LOW_PORTS = "net.ipv4.ip_unprivileged_port_start"
_RESTARTS = {"no": "no", "always": "always", "unless-stopped": "always", "on-failure": "on-failure"}
_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "µs": 1e-6, "us": 1e-6, "ns": 1e-9}


def literal(text: str) -> str:
    """For a command line of systemd's, which would expand these."""
    return text.replace("%", "%%").replace("$", "$$")


def quoted(text: str) -> str:
    if re.fullmatch(r"[\w@%+=:,./${}-]+", text, re.A):
        return text
    return '"' + re.sub(r'[\\"\0-\x1f\x7f]', lambda match: f"\\x{ord(match[0]):02x}", text) + '"'


def _text(sections: Mapping[str, Sequence[str]]) -> str:
    return "\n".join(f"[{name}]\n" + "".join(f"{line}\n" for line in sections[name]) for name in sections)


def _seconds(duration: str) -> int:
    return round(sum(float(n) * _SECONDS[unit] for n, unit in re.findall(r"([\d.]+)([^\d.]+)", duration)))


def _items(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [f"{key}={inner}" for key, inner in value.items()]
    return [
        str(item).lower() if item is True else str(item)
        for item in (value if isinstance(value, list) else [value])
    ]


def _plain(model: Model, key: str, text: str) -> str:
    """For a line that the generator takes as it stands."""
    if not text.isprintable() or text != text.strip() or re.search(r'["\\]', text):
        raise model.refusal(key, f"{text!r} has a character that a unit cannot hold", "Choose another name.")
    return literal(text)


def network(model: Model, name: str) -> str:
    key, section = f"networks.{name}", model.config["networks"][name]
    if section.get("external"):
        raise model.refusal(
            f"{key}.external", "nothing else would make it on a device", "Take that line out."
        )
    known = ("name", "driver", "driver_opts", "internal", "ipam", "enable_ipv6", "attachable", "labels")
    model.allow_only(key, section, known)
    if (driver := section.get("driver", "bridge")) not in ("bridge", "macvlan", "ipvlan"):
        raise model.refusal(f"{key}.driver", f"Podman has no driver {driver}", "Use bridge.")
    options = section.get("driver_opts", {})
    model.allow_only(
        f"{key}.driver_opts", options, ("parent", "mode", "mtu", "com.docker.network.driver.mtu")
    )
    lines = [f"NetworkName={section['name']}", f"Driver={driver}", *(f"Options={o}" for o in _items(options))]
    lines += ["Options=isolate=true"] * (driver == "bridge")  # as Docker's are
    lines += ["Internal=true"] * bool(section.get("internal")) + ["IPv6=true"] * bool(
        section.get("enable_ipv6")
    )
    ipam = {k: v for k, v in section.get("ipam", {}).items() if (k, v) != ("driver", "default")}
    model.allow_only(f"{key}.ipam", ipam, ["config"])
    for pool in ipam.get("config", ()):
        names = {"subnet": "Subnet", "gateway": "Gateway", "ip_range": "IPRange"}
        model.allow_only(f"{key}.ipam.config", pool, list(names))
        lines += [f"{names[field]}={value}" for field, value in pool.items()]
    return _text({"Network": [_plain(model, key, line) for line in lines]})


class Service:
    def __init__(self, model: Model, mounts: Mounts, name: str, image: str) -> None:
        self._model, self._name, self._section = model, name, model.services[name]
        self._key, self._runtime = f"services.{name}", f"/{compose.RUNTIME}/{name}"
        self._check_keys()
        self.written: dict[str, str] = {}  # files of the release, by their paths
        self.plan: Section = {"container": self._section.get("container_name", name), "variables": {}}
        self.plan |= {key: {} for key in ("environment", "words")}
        self.plan |= {key: [] for key in ("awaits", "env_files", "fixed", "needed_files", "secrets")}
        self.mounts = [*self._mounts(mounts), *self._secrets(), *self._configs(mounts)]
        self.plan["folders"] = [mount.folder for mount in self.mounts if mount.folder]
        grace = _seconds(self._section.get("stop_grace_period", "10s"))
        self.quadlet = _text(
            {
                "Unit": [f"Description=Compose service {name}", "StartLimitIntervalSec=0", *self._order()],
                "Container": [*self._container(image), f"StopTimeout={grace}"],
                "Service": [*self._supervision(), f"TimeoutStopSec={grace + 60}"],
                "Install": ["WantedBy=multi-user.target"],
            }
        )

    def _refusal(self, key: str, reason: str, hint: str) -> Error:
        return self._model.refusal(f"{self._key}.{key}", reason, hint)

    def _check_keys(self) -> None:
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", self._name, re.A):
            hint = "Begin it with a letter or a digit, and keep to 100 characters."
            raise self._model.refusal(self._key, "this is no name for a container", hint)
        for key, value in self._section.items():
            if value and key not in (*_OPTIONS, *_TRANSLATED, *_FOR_THE_LAPTOP):
                drop_in = f"mkosi.extra/etc/containers/systemd/compose-{self._name}.container.d/"
                hint = _WAYS_OUT.get(key, f"Take it out, and give Podman's own setting in {drop_in}.")
                raise self._refusal(key, "abupdate cannot do this on a device", hint)
        if not re.fullmatch(r"(linux/)?(arm64|aarch64)(/v8)?|linux", self._section.get("platform", "linux")):
            raise self._refusal("platform", "a device runs linux/arm64", "Write that, or take the line out.")

    def _note_variables(self, text: str) -> bool:
        """Returns whether it has any that the device has to give."""
        for name in (names := compose.PLACEHOLDER.findall(text)):
            uses = set(self._model.uses[self._name].get(name, [("?", "")]))
            demands = sorted(use for use in uses if use[0].endswith("?"))
            [(operator, default), *others] = demands[:1] or uses
            if others:
                raise self._model.refusal(self._key, f"${{{name}}} has two defaults", "Give it one.")
            self.plan["variables"][name] = operator, default.replace("$$", "$")
        return bool(names)

    def _word(self, text: str | list[str]) -> str:
        """One argument. A list is JSON. The generator would lose an empty one, and systemd a lone ;."""
        whole = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
        if not self._note_variables(whole) and whole not in ("", ";"):
            return quoted(literal(whole))
        self.plan["words"][name := f"COMPOSE_WORD_{len(self.plan['words'])}"] = text
        return f"${{{name}}}"

    def _mounts(self, mounts: Mounts) -> Iterator[Mount]:
        entries = self._section.get("volumes", ())
        return (mounts.place(self._name, entry) for entry in entries if entry["type"] != "tmpfs")

    def _secret_file(self, key: str, name: str) -> str:
        if not re.fullmatch(r"\w[\w.@+-]*", name, re.A) or (key, name) == ("secrets", compose.DOTENV):
            raise self._refusal(key, f"{name!r} cannot be provisioned under that name", "Rename it.")
        return name

    def _secrets(self) -> Iterator[Mount]:
        for number, use in enumerate(self._section.get("secrets", ())):
            secret = self._model.config["secrets"][use["source"]]
            self._model.allow_only(
                f"secrets.{use['source']}", secret, ("name", "file", "environment", "external")
            )
            if variable := secret.get("environment"):
                self.plan["variables"][variable] = "?", ""
                source = {"text": compose.placeholder(variable)}
            else:
                source = {"file": self._secret_file("secrets", use["source"])}
                self.plan["needed_files"].append(use["source"])
            if not all(str(use.get(key, 0)).isdecimal() for key in ("uid", "gid")):
                raise self._refusal("secrets", "uid and gid have to be numbers", "Write the number.")
            owner = {key: int(use.get(key, 0)) for key in ("uid", "gid")}
            self.plan["secrets"].append({**source, **owner, "mode": use.get("mode", 0o444)})
            target = PurePosixPath("/run/secrets", use.get("target", use["source"]))
            yield Mount(f"{self._runtime}/secret-{number}", str(target), ["ro"])

    def _configs(self, mounts: Mounts) -> Iterator[Mount]:
        for use in self._section.get("configs", ()):
            key, config = f"configs.{use['source']}", self._model.config["configs"][use["source"]]
            self._model.allow_only(key, config, ("name", "file", "content"))
            self._model.allow_only(f"{self._key}.configs", use, ("source", "target"))
            target = str(PurePosixPath("/", use.get("target", use["source"])))
            if "file" in config:
                yield mounts.shipped(key, self._name, self._model.project / config["file"], target)
            else:
                place = f"/{compose.RELEASE}/{self._name}/configs/{use['source']}"
                self.written[place] = config.get("content", "")
                yield Mount(place, target, ["ro"])

    def _order(self) -> Iterator[str]:
        """Not by Requires=, since under Compose a service outlives those that it depends on."""
        for other, need in self._section.get("depends_on", {}).items():
            if other in self._model.services:
                yield from (f"{key}={compose.unit_of(other)}" for key in ("Wants", "After"))
                if need["condition"] != "service_started" and need.get("required", True):
                    self.plan["awaits"].append(other)

    def _supervision(self) -> Iterator[str]:
        policy = self._section.get("deploy", {}).get("restart_policy", {}).get("condition")
        policy = {"none": "no", "any": "always"}.get(policy, policy) or self._section.get("restart", "no")
        if not (restart := _RESTARTS.get(policy.partition(":")[0])):
            raise self._refusal("restart", f"there is no policy {policy!r}", f"Use {', '.join(_RESTARTS)}.")
        needs = (other.get("depends_on", {}).get(self._name, {}) for other in self._model.services.values())
        if any(need.get("condition") == "service_completed_successfully" for need in needs):
            yield from ("Type=oneshot", "RemainAfterExit=yes")
            restart = restart.replace("always", "on-failure")
        yield f"ExecStartPre={PROGRAM} prepare {self._name}"
        yield f"EnvironmentFile=-{self._runtime}/unit.env"
        yield "TimeoutStartSec=infinity"  # it waits for others, and a trial has a deadline of its own
        yield from (f"Restart={restart}", "RestartSec=1", "RestartSteps=5", "RestartMaxDelaySec=30")

    def _container(self, image: str) -> Iterator[str]:
        yield f"Image={_plain(self._model, f'{self._key}.image', image)}"
        yield f"ContainerName={_plain(self._model, f'{self._key}.container_name', self.plan['container'])}"
        for key, lines in (
            ("networks", self._networks()),
            ("ports", self._ports()),
            ("volumes", self._volumes()),
        ):
            yield from (_plain(self._model, f"{self._key}.{key}", line) for line in lines)
        yield from self._environment()
        for option, value in (*self._options(), *self._limits(), *self._health()):
            if isinstance(value, str) and not compose.PLACEHOLDER.search(value):
                yield f"PodmanArgs={self._word(f'--{option}={value}')}"
            else:
                yield f"PodmanArgs=--{option} {self._word(value)}"
        if command := self._section.get("command"):
            yield f"Exec={' '.join(map(self._word, command))}"

    def _networks(self) -> Iterator[str]:
        if mode := self._section.get("network_mode"):
            if mode.startswith("service:"):
                mode = f"compose-{mode.removeprefix('service:')}.container"
            elif mode not in ("host", "none", "bridge"):
                hint = "Use host, none, bridge or service:NAME."
                raise self._refusal("network_mode", f"a device cannot have {mode}", hint)
            yield f"Network={mode}"
        links = (
            link.partition(":") for other in self._model.services.values() for link in other.get("links", ())
        )
        aliases = [self._name, *(alias for name, _, alias in links if name == self._name and alias)]
        aliases += filter(None, [self._section.get("hostname")])
        for name, settings in self._section.get("networks", {}).items():
            names, settings = (
                {"ipv4_address": "ip", "ipv6_address": "ip6", "mac_address": "mac"},
                settings or {},
            )
            self._model.allow_only(f"{self._key}.networks.{name}", settings, ("aliases", *names))
            options = [f"alias={alias}" for alias in dict.fromkeys([*aliases, *settings.get("aliases", ())])]
            options += [f"{option}={settings[key]}" for key, option in names.items() if key in settings]
            yield f"Network=compose-{name}.network:{','.join(options)}"

    def _ports(self) -> Iterator[str]:
        for port in () if self._section.get("network_mode") == "host" else self._section.get("ports", ()):
            # Of a range for one port, Docker takes the first that is free.
            address, published = port.get("host_ip", ""), port.get("published", "").partition("-")[0]
            address, published = f"[{address}]" if ":" in address else address, published.lstrip("0")
            outside = f"{address}:{published}:" if address else f"{published}:" if published else ""
            yield f"PublishPort={outside}{port['target']}/{port.get('protocol', 'tcp')}"

    def _volumes(self) -> Iterator[str]:
        for mount in self.mounts:
            if (
                ":" in mount.source + mount.target
                or not mount.target.startswith("/")
                or ".." in mount.target.split("/")
            ):
                hint = "Mount it at a plain, absolute path, and use no colon in either."
                raise self._refusal("volumes", f"Podman cannot mount {mount.source} at {mount.target}", hint)
            yield f"Volume={':'.join(filter(None, (mount.source, mount.target, ','.join(mount.options))))}"
        yield from (f"Tmpfs={entry}" for entry in self._section.get("tmpfs", ()))
        for entry in (entry for entry in self._section.get("volumes", ()) if entry["type"] == "tmpfs"):
            tmpfs = entry.get("tmpfs", {})
            options = [f"size={tmpfs['size']}"] if "size" in tmpfs else []
            options.append(f"mode={tmpfs.get('mode', 0o1777):o}")
            yield f"Tmpfs={entry['target']}:{','.join(options)}"

    def _environment(self) -> Iterator[str]:
        for path, is_required in self._model.private_env_files[self._name].items():
            parts = os.path.relpath(path, self._model.project).split("/")
            name = "-".join(filter(None, (part.lstrip(".") for part in parts)))
            self.plan["env_files"].append(self._secret_file("env_file", name))
            self.plan["needed_files"] += [name] * is_required
        if self.plan["env_files"]:
            written = self._model.written["services"][self._name].get("environment") or ()
            self.plan["fixed"] = sorted(entry.partition("=")[0] for entry in written)
        for name, value in self._section.get("environment", {}).items():
            if value is None:
                self.plan["variables"].setdefault(name, ("optional", ""))
                self.plan["environment"][name] = compose.placeholder(name)
            elif self._note_variables(value) or (self.plan["env_files"] and name not in self.plan["fixed"]):
                self.plan["environment"][name] = value
            else:
                yield f"Environment={quoted(literal(f'{name}={value}'))}"
        yield f"EnvironmentFile={self._runtime}/container.env"

    def _options(self) -> Iterator[tuple[str, str | list[str]]]:
        section = self._section
        yield from (
            (_OPTIONS[key], item) for key in _OPTIONS if section.get(key) for item in _items(section[key])
        )
        yield from self._docker_defaults()
        if (entrypoint := section.get("entrypoint")) is not None:
            yield "entrypoint", entrypoint or ""
        for device in section.get("devices", ()):
            yield "device", ":".join(filter(None, map(device.get, ("source", "target", "permissions"))))
        yield from (("add-host", entry.replace("=", ":", 1)) for entry in section.get("extra_hosts", ()))
        for entry in section.get("security_opt", ()):
            name, value = [*re.split("[:=]", entry, maxsplit=1), "true"][:2]
            if name == "seccomp" and value != "unconfined":
                raise self._refusal("security_opt", "a device does not have that profile", "Take it out.")
            yield "security-opt", "unmask=ALL" if name == "systempaths" else f"{name}={value}"
        for key in (key for key in ("ipc", "pid") if key in section):
            if section[key] not in ("host", "private", "shareable"):
                raise self._refusal(key, f"a device cannot have {section[key]}", "Use host, or take it out.")
            yield key, section[key]
        driver = section.get("logging", {}).get("driver", "journald")
        if driver not in ("json-file", "local", "journald", "none"):
            hint = "Take it out. The log goes to the journal, from where you can forward it."
            raise self._refusal("logging.driver", f"Podman has no driver {driver}", hint)
        yield from [("log-driver", "none")] * (driver == "none")

    def _docker_defaults(self) -> Iterator[tuple[str, str]]:
        """Where Podman's are stricter, and images count on Docker's."""
        dropped = {name.upper().removeprefix("CAP_") for name in self._section.get("cap_drop", ())}
        if not self._section.get("privileged") and "ALL" not in dropped:
            yield from (
                ("cap-add", name) for name in ("AUDIT_WRITE", "MKNOD", "NET_RAW") if name not in dropped
            )
        has_own_network = self._section.get("network_mode", "bridge") == "bridge"
        if has_own_network and _LOW_PORTS not in self._section.get("sysctls", {}):
            yield "sysctl", f"{_LOW_PORTS}=0"

    def _limits(self) -> Iterator[tuple[str, str]]:
        for name, limit in self._section.get("ulimits", {}).items():
            soft, hard = (
                (limit.get("soft", 0), limit.get("hard", 0)) if isinstance(limit, dict) else (limit, limit)
            )
            yield "ulimit", f"{name}={soft}:{hard}"
        key, deploy = f"{self._key}.deploy", self._section.get("deploy", {})
        deploy = {k: v for k, v in deploy.items() if (k, v) not in (("replicas", 1), ("mode", "replicated"))}
        if "replicas" in deploy:
            raise self._refusal("deploy.replicas", "a device runs each service once", _WAYS_OUT["scale"])
        self._model.allow_only(key, deploy, ("resources", "restart_policy"))
        self._model.allow_only(f"{key}.restart_policy", deploy.get("restart_policy", {}), ["condition"])
        for kind, options in (
            ("limits", {"cpus": "cpus", "memory": "memory", "pids": "pids-limit"}),
            ("reservations", {"memory": "memory-reservation"}),
        ):
            values = deploy.get("resources", {}).get(kind, {})
            self._model.allow_only(f"{key}.resources.{kind}", values, list(options))
            yield from ((options[name], str(value)) for name, value in values.items() if value)

    def _health(self) -> Iterator[tuple[str, str | list[str]]]:
        if not (health := self._section.get("healthcheck")):
            return
        kind, *words = ["NONE"] if health.get("disable") else health.get("test") or [""]
        if kind == "NONE":
            yield "no-healthcheck", "true"
            return
        if not words:
            hint = "Repeat the image's own test here."
            raise self._refusal("healthcheck", "Podman takes these settings only with a test", hint)
        # Podman splits a list that begins with CMD anew, and gives a list of one word to a shell.
        yield (
            "health-cmd",
            [kind, " ".join(words)] if kind != "CMD" else words if words[1:] else f"CMD {words[0]}",
        )
        for key in ("interval", "timeout", "retries", "start_period"):
            if health.get(key):
                value = f"{max(1, _seconds(health[key]))}s" if key != "retries" else str(health[key])
                yield f"health-{key.replace('_', '-')}", value
