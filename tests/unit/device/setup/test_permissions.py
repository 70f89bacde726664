import pytest

from abupdate.device.setup import permissions
from abupdate.errors import Error
from abupdate.signing import keys
from trees import put


def read(tree, key, text):
    put(tree, f"{permissions.KEYS}/support.pub", keys.public_pem(key))
    put(tree, permissions.FILE, text)
    return permissions.read(tree)


def test_the_list_reads_as_people_save_it(tmp_path, key):
    text = '# who\r\nsupport.pub\tLogs\r\nRelease secrets "app/token:app" app, web.service\r\n'
    logs, secret = read(tmp_path, key, text.encode("utf-16"))
    assert (logs.key, logs.kind, secret.key) == (keys.public_of(key), "logs", None)
    assert (str(secret.secret.path), secret.secret.owner, secret.units) == (
        "app/token",
        "app",
        ("app.service", "web.service"),
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("support", "write a key's name"),
        ("nobody logs", "there is no key"),
        ("support logs shell", "nothing follows"),
        ("support secret", "a path and its units follow"),
        ("support secret ../x", "no place for a secret"),
        ("support secret app/token abupdate-api", "not a unit"),
        *(
            (f"support secret {path}", "can give root")
            for path in ("credentials/x", "root.authorized_keys", "wifi.conf")
        ),
        *(
            (f"release secret {path}", "abupdate uses")
            for path in ("state.json", "ssh_host_ed25519_key.pub", "factory-setup/x")
        ),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, key, line, cause):
    with pytest.raises(Error, match=f"line 2: .*{cause}"):
        read(tmp_path, key, f"support logs\n{line}\n")
