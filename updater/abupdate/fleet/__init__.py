"""At the maker's desk: reading the devices' reports, and steering rollouts by them."""
