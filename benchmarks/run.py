"""Races Tegula's kernels against their peers on a CUDA GPU, and prints ratios: above 1, Tegula is faster.

    python benchmarks/run.py                        every case
    python benchmarks/run.py "^gemm 4096" launch    cases whose name matches a regular expression
    python benchmarks/run.py --compilers all        Triton and TileLang too, where they are installed

It needs PyTorch. A child process does the work, and is replaced if a kernel faults or hangs.
"""

import argparse
import json
import multiprocessing
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

START_SECONDS = 300


def first_line(error):
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def work(options, done, pipe):
    """Sends the device's name and the list of jobs, then a result for each job after the first `done`."""
    import torch

    from benchmarks.cases import CASES
    from benchmarks.compilers import COMPILERS, installed
    from benchmarks.harness import race

    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a CUDA GPU, and a PyTorch that sees it.")
    chosen = [case for case in CASES if any(re.search(pattern, case.name) for pattern in options.patterns)]
    jobs = []
    for case in chosen:
        for compiler in installed() if options.compilers == "all" else options.compilers.split(","):
            configs, build = COMPILERS[compiler](case, options.target)
            about = {"case": case.name, "peer": case.peer, "compiler": compiler}
            jobs += [(case, build, about | {"config": config}) for config in configs[: options.configs]]

    with ThreadPoolExecutor() as pool:
        kernels = [pool.submit(build, about["config"]) for _, build, about in jobs[done:]]
    machine = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    pipe.send((machine, [about for *_, about in jobs]))

    current = problem = None
    for (case, *_), kernel in zip(jobs[done:], kernels, strict=True):
        try:
            if case is not current:
                torch.manual_seed(0)
                problem, current = case.problem(), case
            pipe.send(race(case, problem, kernel.result(), options.rounds))
        except Exception as error:
            may_have_faulted = kernel.exception() is None and not isinstance(error, AssertionError)
            pipe.send({"failed": first_line(error), "restart": may_have_faulted})


def receive(pipe, seconds):
    try:
        return pipe.recv() if pipe.poll(seconds) else None
    except EOFError:
        return None


def results(options):
    """Yields each job's result."""
    context = multiprocessing.get_context("spawn")
    done, jobs = 0, None
    while jobs is None or done < len(jobs):
        pipe, far_end = context.Pipe()
        child = context.Process(target=work, args=(options, done, far_end), daemon=True)
        child.start()
        far_end.close()
        machine, jobs = receive(pipe, START_SECONDS) or sys.exit("The benchmark did not start.")
        if done == 0:
            print(machine, flush=True)
        for job in jobs[done:]:
            result = receive(pipe, options.timeout) or {"failed": "crashed or timed out", "restart": True}
            done += 1
            yield {"machine": machine} | job | result
            if result.get("restart"):
                break
        child.kill()
        child.join()


def describe(result):
    start = f"{result['case']:38} {result['compiler']:8} {'/'.join(map(str, result['config'].values())):18}"
    if "failed" in result:
        return f"{start} FAILED {result['failed']}"
    cells = [f"{result['ratio']:.3f} of {result['peer']}"]
    cells.append(f"{result['seconds'] * 1e6:8.1f} / {result['peer_seconds'] * 1e6:.1f} us")
    if result["flop"]:
        cells.append(f"{result['flop'] / result['seconds'] * 1e-12:.0f} TFLOP/s")
    if result["registers"]:
        cells.append(f"{result['registers']} registers")
    if result["spilled_bytes"]:
        cells.append(f"{result['spilled_bytes']} bytes spilled")
    return f"{start} {', '.join(cells)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=[""])
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--compilers", default="tegula", help="all, or some of tegula,triton,tilelang")
    parser.add_argument("--configs", type=int, help="try only this many configurations of each case")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--timeout", type=float, default=30, help="seconds for each configuration")
    parser.add_argument("--json", type=Path, help="write every result here")
    parser.add_argument("--chart", type=Path, help="draw the GEMM and attention cases here; needs matplotlib")
    options = parser.parse_args()
    if options.target.startswith("metal"):
        from benchmarks import metal

        return metal.main(options)

    from benchmarks import summary

    seen = []
    for result in results(options):
        print(describe(result), flush=True)
        seen.append(result)
        if options.json:
            options.json.write_text(json.dumps(seen, indent=1))
    if not seen:
        sys.exit("No case matches.")
    print(f"\n{summary.table(seen)}")
    if options.chart:
        summary.draw(seen, options.chart)
    return int(any("failed" in result for result in seen if result["compiler"] == "tegula"))


if __name__ == "__main__":
    sys.exit(main())
