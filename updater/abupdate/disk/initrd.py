"""The names that the initrd's scripts and the updater share. A test holds the scripts to them."""

RUNTIME = "/run/abupdate"

# In RUNTIME.
DEPLOYMENT_FILE = "install"
PARTITION_FILE = "partition"
TRIAL_FILE = "trial"
COUNTED_FILE = "counted"  # this boot counts towards demoting the release
READ_ONLY_FOLDERS = "read-only-folders"  # those of the declared ones that this boot must not write to
WARNINGS = "warnings"
CONDITIONS = "conditions"  # a folder, which may have these files
NO_DATA, NO_STATE, PROVISIONAL_DATA = "no-data", "no-state", "provisional-data"
PARTITIONS = "partitions"
SYSTEM_MOUNT, STATE_MOUNT, DATA_MOUNT = "system", "state", "data"

# On a system partition. A deployment is the folder RELEASES/NUMBER, which holds its tree.
RELEASES = "releases"
TREE = "root"
SYSTEM_OPTIONS = "noatime,compress=zstd"

# On the state partition.
MACHINE_ID = "machine-id"
HOSTNAME = "hostname"  # of a provisioned device
HAS_COPY = "has-copy"  # tells a partition from which files were removed from one that is new
RESET_REQUEST = "factory-reset"  # the next boot is to make the data partition anew
FORGET_OWNER = "forget-owner"  # a line in that file: what an owner has set up goes too
FAILURE_NOTE = "initrd-failure"  # a deployment's number and why its initrd gave up, then the kernel's log
UNFINISHED_BOOTS = "unfinished-boots"  # a folder, with a count for each release ID

# On the data partition.
ETC = "etc"
ETC_CURRENT, ETC_NEXT, ETC_TRIAL = "current", "next", "trial-"  # the last is followed by a number
ETC_UNCHANGED = "unchanged.json"
ETC_VERSION = "version"
IDENTITY_COPY = "identity.tar"
SET_ASIDE = "set-aside"
TRIALS = "trials"
RESERVE = "reserve"
KEPT = "kept"
LEFT = "left"  # in a record there: its release has been left, and what it wrote by then is set aside
RESTORE_REQUEST = "restore"
RECALL = "recall"  # in a record that gives an earlier release's trial its own data
RETURNING = "returning"  # that record, while the recalled release takes its data back

# In a release.
FACTORY = "usr/share/factory"  # has what it ships in /var, /home and /root
TRIAL_DATA = "usr/lib/abupdate/trial-data"
DATA_OPENER = "usr/lib/abupdate/open-data"  # a release that has this program encrypts the data partition
