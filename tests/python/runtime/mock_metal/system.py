"""A Mac, as far as Tegula's runtime can tell. A method here answers the message of its name, with `_` for `:`."""

import ctypes
import os
import traceback

import numpy as np

WORDS = ctypes.POINTER(ctypes.c_uint64)
LANES = np.arange(32)[:, None]


def m5_cells(slots):
    """The rows and columns of a cooperative tensor of 16 rows."""
    index = np.arange(slots)
    rows = (LANES >> 2 & 4 | LANES >> 1 & 3) + (index & 4) * 2
    return rows, (LANES & 8) + (LANES & 1) * 4 + (index & 3) + index // 8 * 16


def triple(address):
    return tuple(ctypes.cast(address, WORDS)[:3])


class Mac:
    def __init__(self, family=1010, system=(26, 2, 0), probe="right", guest=False):
        self.family, self.system, self.probe, self.guest = family, system, probe, guest
        self.objects, self.owned, self.faults = [None], set(), []
        self.libraries, self.dispatches, self.kernels = [], [], {"probe": self.run_probe}
        self.most_threads, self.compile_error, self.run_error = 1024, None, None
        self.callback = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_uint64, ctypes.c_char_p, WORDS)(self.receive)
        hook = ctypes.c_void_p.in_dll(ctypes.CDLL(os.environ["TEGULA_METAL_LIBRARY"]), "mock_receive")
        hook.value = ctypes.cast(self.callback, ctypes.c_void_p).value

    def make(self, value):
        self.objects.append(value)
        return len(self.objects) - 1

    def receive(self, receiver, message, arguments):
        name = message.decode()
        try:
            if receiver == 0:
                assert not arguments, f"{name} was sent to nil"
                return self.make(name)
            if name == "release":
                self.owned.remove(receiver)
                self.objects[receiver] = None
                return 0
            assert self.objects[receiver] is not None, f"{name} was sent to a released object"
            result = getattr(self, name.replace(":", "_"))(self.objects[receiver], *arguments[: name.count(":")])
            if result and name.startswith("new"):
                self.owned.add(result)
            return int(result or 0)
        except Exception:
            self.faults.append(traceback.format_exc())
            return 0

    def kinds_alive(self):
        return sorted(self.objects[handle]["kind"] for handle in self.owned)

    def autoreleased(self, value):
        assert "NSAutoreleasePool" in self.kinds_alive()
        return self.make(value)

    def string(self, text):
        return self.autoreleased(ctypes.create_string_buffer(text.encode()))

    # Foundation.

    def new(self, kind):
        return self.make({"kind": kind})

    def stringWithUTF8String_(self, _, address):
        return self.string(ctypes.string_at(address).decode("ascii"))

    def UTF8String(self, string):
        return ctypes.addressof(string)

    def localizedDescription(self, error):
        return self.string(error)

    def processInfo(self, _):
        return self.make("process")

    def isOperatingSystemAtLeastVersion_(self, _, version):
        return self.system >= triple(version)

    def respondsToSelector_(self, _, selector):
        return ctypes.string_at(selector) == b"setMathMode:" and self.system >= (15,)

    # The device.

    def name(self, _):
        return self.string("Apple Paravirtual device" if self.guest else f"Apple M{self.family - 1005}")

    def supportsFamily_(self, _, family):
        return 1001 <= family <= self.family

    def newCommandQueue(self, _):
        return self.new("queue")

    def setLanguageVersion_(self, options, version):
        options["language"] = divmod(version, 1 << 16)

    def setMathMode_(self, options, mode):
        assert self.system >= (15,)
        options["safe"] = mode == 0

    def setFastMathEnabled_(self, options, enabled):
        options["safe"] = enabled & 0xFF == 0

    def newLibraryWithSource_options_error_(self, _, source, options, error):
        if self.compile_error:
            ctypes.cast(error, WORDS)[0] = self.autoreleased(self.compile_error)
            return 0
        self.libraries.append(
            self.objects[options] | {"kind": "library", "source": self.objects[source].value.decode()}
        )
        return self.make(self.libraries[-1])

    def newFunctionWithName_(self, library, name):
        entry = self.objects[name].value.decode()
        assert f"kernel void {entry}(" in library["source"]
        return self.make({"kind": "function", "entry": entry})

    def newComputePipelineStateWithFunction_error_(self, _, function, error):
        return self.make(self.objects[function] | {"kind": "pipeline"})

    def maxTotalThreadsPerThreadgroup(self, _):
        return self.most_threads

    def newBufferWithLength_options_(self, _, length, options):
        assert length > 0 and options == 0
        return self.make({"kind": "buffer", "bytes": np.full(length, 0xFF, "uint8")})

    def contents(self, buffer):
        return buffer["bytes"].ctypes.data

    # Commands. They take effect at the wait.

    def commandBuffer(self, _):
        return self.autoreleased({"slots": {}, "work": [], "state": "new"})

    def computeCommandEncoder(self, commands):
        return self.autoreleased(commands)

    def setBuffer_offset_atIndex_(self, commands, buffer, offset, index):
        commands["slots"][index] = self.objects[buffer]["bytes"][offset:]

    def setBytes_length_atIndex_(self, commands, address, length, index):
        commands["slots"][index] = np.frombuffer(ctypes.string_at(address, length), "uint8")

    def setComputePipelineState_(self, commands, pipeline):
        commands["entry"] = self.objects[pipeline]["entry"]

    def dispatchThreadgroups_threadsPerThreadgroup_(self, commands, blocks, threads):
        self.dispatches.append((commands["entry"], triple(blocks), triple(threads)))
        commands["work"].append(
            (commands["entry"], [commands["slots"][slot] for slot in range(len(commands["slots"]))])
        )

    def endEncoding(self, commands):
        commands["state"] = "ended"

    def commit(self, commands):
        assert commands["state"] == "ended"
        commands["state"] = "committed"

    def waitUntilCompleted(self, commands):
        assert commands["state"] == "committed"
        for entry, slots in commands["work"]:
            self.kernels[entry](*slots)

    def error(self, _):
        return self.run_error and self.autoreleased(self.run_error)

    def run_probe(self, memory):
        for places, *products in memory[: 2 * 5 * 32 * 40 * 4].view("float32").reshape(2, 5, 32, 40):
            places[:] = np.hstack([rows * 32 + columns for rows, columns in map(m5_cells, (8, 16, 16))])
            if self.probe == "other layout":
                places[[1, 2]] = places[[2, 1]]
            for form, record in enumerate(products):
                left, right = np.zeros((16, 16)), np.zeros((16, 32))
                (left.T if form & 2 else left)[m5_cells(8)] = record[:, :8] * 3 - 1
                rows, columns = m5_cells(16)
                right[(columns % 16, rows + columns // 16 * 16) if form & 1 else (rows, columns)] = (
                    record[:, 8:24] * 3 - 1
                )
                record[:, 24:] = (left @ right + 1)[rows, columns]
            if self.probe == "wrong product":
                products[-1][31, 39] += 1
