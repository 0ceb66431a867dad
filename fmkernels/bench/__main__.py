"""Times fmkernels against eager torch, torch.compile and the installed peers."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm.auto import tqdm

from fmkernels.bench import cases, report
from fmkernels.bench.race import Race
from fmkernels.bench.workload import LAYOUTS, OURS_COMPILED, Case, installed


def shape(text: str) -> tuple[int, ...]:
    sizes = text.lower().replace(",", "x").split("x")
    if len(sizes) < 2 or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a batch's shape, such as 8x4096x64")
    return tuple(map(int, sizes))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m fmkernels.bench",
        description=__doc__,
        epilog=f"ops: {', '.join(cases.WORKLOADS)}",
    )
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--preset", nargs="+", choices=cases.PRESETS, help="default: image")
    source.add_argument(
        "--shapes", nargs="+", type=shape, metavar="BxCxHxW", help="your own shapes"
    )
    source.add_argument("--sweep", type=positive, metavar="N", help="N random cases, worst first")
    source.add_argument(
        "--compare", nargs=2, type=Path, metavar="JSON", help="compare two result files"
    )
    add("--show", type=Path, metavar="JSON", help="print a result file, or its --preset or --ops")
    add("--ops", nargs="+", choices=cases.WORKLOADS, metavar="OP", help="listed below")
    add("--dtypes", nargs="+", choices=cases.DTYPES, help="default: float32 and bfloat16")
    add("--layout", choices=LAYOUTS, help="of the inputs")
    add(
        "--device",
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="default: %(default)s",
    )
    add("--threads", type=positive, help="default: torch's own")
    add("--seconds", type=float, default=1.5, help="to time each case for; default: %(default)s")
    add("--seed", type=int, default=0, help="of the sweep")
    add("--fewest-elements", type=positive, default=100, help="in a case of the sweep")
    add("--most-elements", type=positive, default=10**8, help="in a case of the sweep")
    add("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    add("--compile-ours", action="store_true", help="also time our ops inside torch.compile")
    add("--json", type=Path, help="write the results here")
    add("--plot", type=Path, metavar="PNG", help="draw the results here")
    return parser


def chosen_cases(options: argparse.Namespace) -> list[Case]:
    if options.sweep:
        chosen = cases.sweep(
            options.sweep,
            options.seed,
            options.most_elements,
            options.ops or (),
            options.fewest_elements,
        )
    elif options.shapes:
        chosen = cases.grid(options.ops or cases.CORE_OPS, options.shapes)
    else:
        chosen = [case for name in options.preset or ["image"] for case in cases.PRESETS[name]]
    if options.ops and not options.sweep:
        # Ops that the preset has select from it; any other op runs on the preset's shapes.
        others = [op for op in options.ops if all(case.op != op for case in chosen)]
        shapes = list(dict.fromkeys(case.shape for case in chosen))
        chosen = [case for case in chosen if case.op in options.ops] + cases.grid(others, shapes)
    overrides = {
        name: value for name in ("device", "layout", "threads") if (value := getattr(options, name))
    }
    chosen = [
        dataclasses.replace(case, dtype=dtype, **overrides)
        for case in chosen
        for dtype in options.dtypes or [case.dtype]
    ]
    return list(dict.fromkeys(chosen))


def measure(options: argparse.Namespace) -> list[report.Result]:
    chosen = chosen_cases(options)
    for case in chosen:
        cases.check_case(case)
    without = ["compiled"] * options.no_compile + [OURS_COMPILED] * (not options.compile_ours)
    threads, results = torch.get_num_threads(), []
    for case in (bar := tqdm(chosen, unit="case")):
        bar.set_description(str(case))
        torch.set_num_threads(case.threads or threads)
        results.append(Race(case, without).run(options.seconds))
        if options.json:
            report.save(options.json, results)
    if options.sweep:
        results.sort(key=lambda result: (report.best_alternative(result) or ("", 0.0))[1])
    return results


def shown(options: argparse.Namespace) -> list[report.Result]:
    names = {str(case) for preset in options.preset or () for case in cases.PRESETS[preset]}
    return [
        result
        for result in report.load(options.show)
        if (not names or result["name"] in names)
        and result["op"] in (options.ops or [result["op"]])
    ]


def main(arguments: Sequence[str]) -> None:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if options.plot and not installed("matplotlib"):
        parser.error("--plot needs matplotlib")
    if options.plot and (options.compare or options.plot.suffix not in (".png", ".svg", ".pdf")):
        parser.error("--plot takes a .png, .svg or .pdf file, and does not go with --compare")
    try:
        if options.compare:
            print(report.comparison(*map(report.load, options.compare)))
            return
        results = shown(options) if options.show else measure(options)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(report.table(results), report.summary(results), sep="\n\n")
    if options.plot:
        report.plot(results, options.plot)


if __name__ == "__main__":
    main(sys.argv[1:])
