#!/bin/bash
# configure.sh: adds to /work/config what its options select, and drops those whose conditions are not met.
exec make KCONFIG_CONFIG=/work/config olddefconfig
