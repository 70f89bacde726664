"""The names on a disk that the initrd need not know."""

# For each strategy. An image has its release on the first.
SYSTEM_PARTITIONS = {"snapshot": ("system",), "seed": ("system-a", "system-b")}

# Beside each deployment's tree.
MANIFEST = "manifest"

# In a release with the profile backup.
BACKUP_PROFILE = "usr/lib/abupdate/must-restore"
# In one that takes requests: who may ask what, and what the profile brings.
REQUESTS = "usr/lib/abupdate/requests"
REQUESTS_UNIT = "usr/lib/systemd/system/abupdate-requests.service"

# The data partition's type in an image whose release encrypts it.
ENCRYPTED_TYPE = "CA7D7CCB-63ED-4C53-861C-1742536059CC"

# On the state partition.
DEVICE_ID = "device-id"
HOST_KEY = "ssh_host_ed25519_key"
LAST_REPORT = "report.json"  # on the data partition too
BACKUP_PASSWORD, BACKUP_LOGIN = "backup-password", "backup-login"
BACKUP_MARK = "backed-up"  # the repository's backups are this card's own, or it has restored one
BACKUP_RESTORE = "restore-backup"  # a request
CARD = "card"
SECRETS_ON_TRIAL = "secrets-on-trial"  # a folder with the old ones, while a request tries new ones
