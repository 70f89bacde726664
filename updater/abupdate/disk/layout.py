"""The names on a disk that the initrd need not know."""

# For each strategy. An image has its release on the first.
SYSTEM_PARTITIONS = {"snapshot": ("system",), "seed": ("system-a", "system-b")}

# Beside each deployment's tree.
MANIFEST = "manifest"

# The data partition's type in an image whose release encrypts it.
ENCRYPTED_TYPE = "CA7D7CCB-63ED-4C53-861C-1742536059CC"

# On the state partition.
DEVICE_ID = "device-id"
HOST_KEY = "ssh_host_ed25519_key"
LAST_REPORT = "report.json"  # on the data partition too
