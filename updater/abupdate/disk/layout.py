"""The names of the system partitions, and of what lies on them."""

# For each strategy. An image has its release on the first.
SYSTEM_PARTITIONS = {"snapshot": ("system",), "seed": ("system-a", "system-b")}

# An installed release is the folder RELEASES/INSTALL, which holds the other two.
RELEASES = "releases"
TREE = "root"
MANIFEST = "manifest"
