"""Loops along rows of thousands of elements, which may start anywhere within a vector."""

from program import Node
from tiles import Tiles, narrowed


class LongRows(Tiles):
    def along_rows(self):
        """Rows pass through a fragment in pieces, on their way to another tensor and to a number for each row."""
        rng, (columns, rows) = self.rng, self.grid
        if self.is_tall:
            return []
        count, piece, pieces = rng.choice([1, 1, 2, 3]), rng.choice([2048, 2048, 4096, 2043]), rng.choice([1, 1, 2])
        start = rng.choice([0, 0, 0, 1, 8])
        shape = [columns * rows * count, start + piece * pieces - rng.choice([0, 1, 2, 3, 5])]
        dtype = rng.choice(["float16", "bfloat16", "int8", "float32"])
        source, result = self.tensor("In", shape, dtype), self.tensor("Out", shape, rng.choice([dtype, "int32"]))
        totals = self.tensor("Out", shape[:1], "int32")
        held, total, step = self.name("row"), self.name("total"), self.name("piece")
        top, left = f"(y * {columns} + x) * {count}", f"{start} + {step} * {piece}"
        each, at = f"for i, j in T.Parallel({count}, {piece}):\n    ", f"{top} + i, {left} + j"
        other = rng.choice(["j", f"{left} + j", "i", f"{held}[i, {piece - 1} - j]" if self.chance(0.3) else "j // 3"])
        loads = [
            f"T.copy({source}[{top}, {left}], {held})",
            f"{each}{held}[i, j] = {source}[{at}] if {left} + j < {shape[1] - 2} else 1",
        ]
        stores = [
            f"T.copy({held}, {result}[{top}, {left}])",
            f"{each}{result}[{at}] = {narrowed(f'{held}[i, j] + {other}')}",
            f"{each}if j % 5 != 0:\n        {result}[{at}] = {narrowed(f'{source}[{at}] * 2')}",
        ]
        reduction = f"T.reduce_{rng.choice(['sum', 'max', 'abssum'])}({held}, {total}, clear=False)"
        body = "\n".join([rng.choice(loads), rng.choice(stores), reduction]).replace("\n", "\n    ")
        lines = [
            f'{held}, {total} = T.alloc_fragment({(count, piece)}, "int32"), T.alloc_fragment(({count},), "int32")',
            f"T.clear({total})",
            f"for {step} in T.serial({pieces}):\n    {body}",
            f"T.copy({total}, {totals}[{top}])",
        ]
        return [Node("\n".join(lines))]
