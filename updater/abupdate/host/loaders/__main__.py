"""python3 -m abupdate.host.loaders: compiles ahead what builds and machines will need."""

from abupdate.host import loaders

for target in (loaders.PI, loaders.VIRT):
    loaders.ensure(target)
