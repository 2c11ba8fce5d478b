"""Kernels that only sum products, and then finish the sums and store or add them, as most real GEMMs do."""

from program import Node
from tiles import Tiles, narrowed


class Endings(Tiles):
    def finished_product(self):
        """Its rings are large, so that a block is alone on its processor."""
        rng, self.k = self.rng, 128 if self.n < 128 else 64
        shape = self.m, self.n
        sums = self.new(shape, True, "fragment", "float32", is_lasting=False)
        name = self.name("k")
        data = f"{self.tensor('Trips', [8], 'int32')}[x] + 3"
        trips = rng.choice(["2", "5", "12", "48", "count", "count * 4", "x + y", data])
        self.long_counters[name] = 48
        with self.inside(in_loop=True, counters=[name]):
            steps = self.product(shape, self.k, sums=sums, clear="False")
        nodes = [Node(f"for {name} in T.Pipelined({trips}, num_stages={rng.choice([4, 6])}):", steps, f"{name} = 0")]
        each, own = f"for i, j in T.Parallel{shape}:\n    ", sums.at("i", "j")
        for _ in range(rng.randint(0, 2)):
            store = f"{own} = {self.finished(own)}"
            nodes.append(Node(each + rng.choice([store, store, f"if (i + j + x) % 3 != 0:\n        {store}"])))
        if self.chance(0.3):
            staged, total = self.name("staged"), self.tensor("Total", [self.ragged(2 * self.m), self.n], "float32")
            through = f'{staged} = T.alloc_shared({shape}, "float32")\nT.copy({sums}, {staged})'
            return [*nodes, Node(f"{through}\nT.atomic_add({total}[y % 2 * {self.m}, 0], {staged})")]
        tensor, (row, column) = self.output_starts(shape, rng.choice(["float16", "bfloat16", "float32"]))
        direct = f"{each}{tensor}[{row} + i, {column} + j] = {self.finished(own)}"
        return [*nodes, Node(rng.choice([direct, f"T.copy({sums}, {tensor}[{row}, {column}])"]))]

    def finished(self, own):
        """A costly value that is still a small integer."""
        line = self.tensor("In", [self.ragged(self.grid[0] * self.n)], "float32")
        other = self.rng.choice([f"{line}[x * {self.n} + j]", f"{line}[i]", f"{line}[y]", "(x - y)", "count"])
        return f'T.cast({narrowed(f"T.floor(T.abs({own}) / 2.0) + {other}")}, "float32") + T.floor({other} / 2.0)'
