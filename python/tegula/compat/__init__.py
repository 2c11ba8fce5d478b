"""TileLang's and TVM's module names, for programs that import them."""
