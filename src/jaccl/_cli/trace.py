"""`jaccl trace`: sums up the traces in a folder, and merges them into one timeline."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from jaccl._cli.table import format_bytes, format_seconds, print_table, printable
from jaccl._errors import Error
from jaccl._watching import timeline
from jaccl._watching.summary import summarise
from jaccl._watching.trace_files import read_worlds

_MOST_ROWS = 20
_NOTABLE_IDLE_SECONDS = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="the folder that JACCL_TRACE named")
    add("-o", "--output", type=Path, metavar="FILE", help="write a timeline that Perfetto opens")
    add("--world", type=int, metavar="N", help="which of several worlds, from 1 (default: last)")
    add("--json", action="store_true", help="print one JSON object")


def main(arguments: argparse.Namespace) -> int:
    worlds = read_worlds(arguments.folder)
    number = len(worlds) if arguments.world is None else arguments.world
    if not 1 <= number <= len(worlds):
        raise Error(f"--world must be from 1 to {len(worlds)}, not {number}")
    if len(worlds) > 1 and arguments.world is None:
        note = f"The folder has {len(worlds)} worlds. This is the last, and --world picks another."
        print(note, file=sys.stderr)
    traces = timeline.align(worlds[number - 1])
    if arguments.output is not None:
        events = ",\n".join(map(json.dumps, timeline.chrome_events(traces)))
        try:
            # It shows all that the traces do, so it is as private as they are.
            with open(arguments.output, "w", opener=partial(os.open, mode=0o600)) as file:
                file.write(f'{{"traceEvents":[\n{events}\n]}}\n')
        except OSError as error:
            raise Error(f"{arguments.output} cannot be written: {error.strerror}") from None
    summary = summarise(traces)
    if arguments.json:
        print(json.dumps(summary | {"world": number, "worlds": len(worlds)}))
    else:
        _print_calls(summary["calls"])
        print()
        _print_ranks(summary)
        _print_links(summary["links"])
        for line in [*_notes(summary), *_findings(summary)]:
            print(line)
    return 0


def _print_calls(calls: list[dict[str, Any]]) -> None:
    rows = [
        [
            call["call"],
            "uneven" if call["bytes"] is None else format_bytes(call["bytes"]),
            str(call["count"]),
            *(format_seconds(call[key]) for key in ("seconds", "median", "longest")),
        ]
        for call in calls[:_MOST_ROWS]
    ]
    print_table(["call", "size", "count", "total", "median", "longest"], rows)
    if len(calls) > _MOST_ROWS:
        print(f"--json has {len(calls) - _MOST_ROWS} more rows, which took less time.")


def _print_ranks(summary: dict[str, Any]) -> None:
    delays = [format_seconds(seconds) for seconds in summary["delayed_others"]]
    ranks = summary["ranks"]
    own = {rank["rank"]: [str(rank["calls"]), format_seconds(rank["waited"])] for rank in ranks}
    rows = [[str(rank), *own.get(rank, ["?", "?"]), delay] for rank, delay in enumerate(delays)]
    print_table(["rank", "calls", "waited", "kept others waiting"], rows)
    print()


def _print_links(links: list[dict[str, Any]]) -> None:
    rows = [
        [_name_pair(link), " + ".join(link["paths"]) or "?", format_seconds(link["seconds"])]
        for link in links[:_MOST_ROWS]
    ]
    if rows:
        print_table(["link of", "path", "held the job up"], rows)
        print()


def _name_pair(link: dict[str, Any]) -> str:
    return "ranks {} and {}".format(*link["ranks"])


def _notes(summary: dict[str, Any]) -> Iterator[str]:
    ranks = summary["ranks"]
    for rank in summary["missing"]:
        yield f"Rank {rank} has no trace here, so waiting for its links counts as waiting for it."
    if any(rank["dropped"] for rank in ranks):
        yield "The traces were full, so this covers only the end of the job."
    if any(rank["running"] for rank in ranks):
        yield "The job was still running when its traces were last saved."
    for failure in dict.fromkeys(rank["failure"] for rank in ranks if rank["failure"]):
        yield f"The job failed: {printable(failure)}"
    for rank, seconds in enumerate(summary["idled_others"]):
        if (each := seconds / max(summary["size"] - 1, 1)) >= _NOTABLE_IDLE_SECONDS:
            waited = f"The others waited {format_seconds(each)} for requests from rank {rank}"
            yield f"{waited}, which is not counted."


def _findings(summary: dict[str, Any]) -> Iterator[str]:
    """The answer to why the job is slow."""
    busy, links, straggler = summary["busy"], summary["links"], summary["straggler"]
    if not busy:
        yield "The traces share no time in which the job was busy."
        return
    if straggler is not None:
        share = summary["delayed_others"][straggler] / (summary["size"] - 1) / busy
        yield f"The straggler is rank {straggler}. Others waited for it {share:.0%} of the time."
    for link in links:
        if link["detour"]:
            way = "the network" if link["detour"] == "network" else "other ranks"
            since = " It has come back." if set(link["paths"]) == {"cable"} else ""
            yield f"A cable between {_name_pair(link)} failed, so its data took {way}.{since}"
    if summary["slow_link"]:
        advice = {
            "cable": "Unless it carried more than the others, test it with `jaccl doctor`.",
            "relay": "It goes through other ranks, so a working cable would be quicker.",
            "network": "It runs on the ordinary network.",
        }.get(max(links[0]["paths"], default=""), "")
        held = f"held the job up {links[0]['seconds'] / busy:.0%} of the time"
        yield f"The link between {_name_pair(links[0])} {held}. {advice}".rstrip()
    elif straggler is None and not any(link["detour"] for link in links):
        yield "No rank and no link stands out as slow."
    yield f"Waiting for data on its way took {summary['moving_data'] / busy:.0%} of the time."
