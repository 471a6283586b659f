"""Run a range of seeds in several processes, and count how they ended."""

import argparse
import collections
import faulthandler
import gc
import logging
import multiprocessing
import sys
import time
import traceback

from simulation import runner

_HUNG_SECONDS = 120
_FAILED = ("FAILED", "")


def seed_range(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


def work(options, seeds, current, results):
    gc.freeze()  # so that looking for a leak does not walk through every module
    logging.disable()  # the planned faults cause warnings
    outcomes = collections.Counter()
    for seed in seeds:
        current.value = seed
        faulthandler.dump_traceback_later(_HUNG_SECONDS, exit=True)
        try:
            outcomes[runner.run(options.mode, seed)] += 1
        except Exception as error:
            print("".join(traceback.format_exception_only(error)), flush=True)
            outcomes[_FAILED] += 1
            if not options.keep_going:
                break
    results.send(outcomes)


def main():
    parser = argparse.ArgumentParser(prog="python -m simulation", description=__doc__)
    parser.add_argument("mode", choices=["programs", "faults"])
    parser.add_argument("seeds", type=seed_range, help="one seed, or FIRST:END without END itself")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--keep-going", action="store_true", help="after a seed has failed")
    options = parser.parse_args()
    if not options.seeds or options.seeds.start < 0 or options.workers < 1:
        parser.error("give at least one seed, none of them negative, and at least one worker")

    started = time.monotonic()
    context = multiprocessing.get_context("fork")
    workers = []
    for index in range(options.workers):
        current, (reader, writer) = context.RawValue("q"), context.Pipe(duplex=False)
        arguments = options, options.seeds[index :: options.workers], current, writer
        context.Process(target=work, args=arguments, daemon=True).start()
        writer.close()
        workers.append((current, reader))
    outcomes = collections.Counter()
    for current, reader in workers:
        try:
            outcomes += reader.recv()
        except EOFError:
            print(
                f"A worker crashed or hung.\nReplay: {runner.command(options.mode, current.value)}"
            )
            outcomes[_FAILED] += 1
    for (kind, ending), count in sorted(outcomes.items()):
        print(f"{count:7} {kind:16} {ending}")
    passed = outcomes.total() - outcomes[_FAILED]
    print(f"{passed} of {len(options.seeds)} seeds passed in {time.monotonic() - started:.0f} s")
    return passed != len(options.seeds)


if __name__ == "__main__":
    sys.exit(main())
