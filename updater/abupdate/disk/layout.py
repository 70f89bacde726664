"""The names of the system partitions, and of what lies on the partitions."""

# For each strategy. An image has its release on the first.
SYSTEM_PARTITIONS = {"snapshot": ("system",), "seed": ("system-a", "system-b")}

# An installed release is the folder RELEASES/INSTALL, which holds the other two.
RELEASES = "releases"
TREE = "root"
MANIFEST = "manifest"

# On the state partition: the next boot is to make the data partition anew. The initrd knows this name too.
RESET_REQUEST = "factory-reset"
# A release that has this program encrypts the data partition.
DATA_OPENER = "usr/lib/abupdate/open-data"
ENCRYPTED_TYPE = "CA7D7CCB-63ED-4C53-861C-1742536059CC"  # that partition's type in its image
