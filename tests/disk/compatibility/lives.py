"""What an earlier release does to a card: lives.py CARD FOLDER KEY STEP...

It runs with that release's code, initrd scripts and tests/cards.py, and prints each step's result as JSON.
"""

import json
import sys
from pathlib import Path

from cryptography.hazmat.primitives.serialization import load_pem_private_key

import app
from cards import Card, Releases, enter_private_mounts
from trees import put

path, folder, key_file = map(Path, sys.argv[1:4])
enter_private_mounts()
releases = Releases(folder, load_pem_private_key(key_file.read_bytes(), None), lambda number: app.DECLARED)


def flash(strategy):
    global card
    card = Card(releases.image(path, strategy), releases)


def follow():
    outcome = card.follow()
    return outcome.result.value, outcome.version


STEPS = {
    "flash": flash,
    "follow": follow,
    "note": lambda number, text: app.start(card.root, number, text),
    "edit": lambda name, text: put(card.root, name, text).name,
    "channel": lambda url: card.configure(Channel=url),
    "delta": lambda old, new: str(releases.delta(old, new)),
}

card = Card(path, releases) if path.exists() else None
try:
    results = [
        (STEPS.get(name) or getattr(card, name))(*rest) for name, *rest in map(json.loads, sys.argv[4:])
    ]
    print(json.dumps(results))
finally:
    if card:
        card.power_off()
