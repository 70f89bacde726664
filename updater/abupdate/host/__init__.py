"""What a workstation needs for `build` and `vm`: the Debian 13 tool tree, archives and the cache."""
