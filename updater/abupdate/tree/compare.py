"""How two entries for one path differ."""

from abupdate.tree.listing import Entry

_ASPECTS = {
    "content": ("sha256", "device"),
    "target": ("target",),
    "mode": ("mode",),
    "owner": ("uid", "gid"),
    "attributes": ("xattrs",),
    "time": ("mtime",),
}


def differences(old: Entry, new: Entry) -> list[str]:
    if old == new:
        return []
    if old.type != new.type:
        return ["type"]
    found = [
        aspect for aspect, names in _ASPECTS.items() if any(getattr(old, n) != getattr(new, n) for n in names)
    ]
    return found if old.path == new.path else [*found, "links"]
