"""The tile programs that `tegula.ops` runs. To fuse something into one, copy its file."""
