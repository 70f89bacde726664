"""Writing the source of an overlay that has parameters."""

from collections import defaultdict


class Overlay:
    def __init__(self) -> None:
        self._fragments: list[str] = []
        self._parameters: dict[str, list[str]] = defaultdict(list)

    def add(self, target: str, body: str, *, awake: bool = True, label: str = "") -> int:
        """`target` is "&label", a path or an alias. Returns the number of the fragment.

        `label` then names the body, and LABEL_fragment the fragment.
        """
        number = len(self._fragments)
        where = f"target = <{target}>;" if target.startswith("&") else f'target-path = "{target}";'
        outer, inner = (f"{label}_fragment: ", f"{label}: ") if label else ("", "")
        state = "__overlay__" if awake else "__dormant__"
        self._fragments.append(f"{outer}fragment@{number} {{ {where} {inner}{state} {{ {body} }}; }};")
        return number

    def parameter(self, name: str, *targets: str) -> None:
        """Each target is a label and a declaration, as "chip reg:0". The label 0 switches fragments."""
        for target in targets:
            label, _, declaration = target.partition(" ")
            node = label if label == "0" else f"&{label}"
            self._parameters[name].append(f'<{node}>, "{declaration}"')
        self._parameters.setdefault(name, [])

    def add_if(self, name: str, values: tuple[int, ...], default: int, target: str, body: str) -> None:
        """Adds a fragment that is awake only while the parameter has one of the values."""
        label = f"chosen{len(self._fragments)}"
        self.add(target, body, awake=default in values, label=label)
        choices = "".join(f"{value}=__overlay__," for value in values)
        self.parameter(name, f"{label} name{{{choices}=__dormant__}}")

    def source(self) -> str:
        rows = [
            f"{name} = {', '.join(parts)};" if parts else f"{name};"
            for name, parts in self._parameters.items()
        ]
        overrides = ["__overrides__ {", *rows, "};"] if rows else []
        return "\n".join(["/dts-v1/; /plugin/; / {", *self._fragments, *overrides, "};"])


def cells(*numbers: int) -> str:
    return f"<{' '.join(map(str, numbers))}>"
