"""The Debian 13 tool tree that `build` and `vm` run their programs in."""
