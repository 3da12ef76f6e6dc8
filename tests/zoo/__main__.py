"""Compares psg with the loop on library models, and writes docs/models.md: `python -m tests.zoo [model ...]`."""

import argparse
import sys
import textwrap
from pathlib import Path

import transformers

from tests.zoo import full_size, hugging_face, page, vision
from tests.zoo.judging import judge

MODELS = hugging_face.MODELS | vision.MODELS
PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def _show(name, result, counts, details):
    shares = ", ".join(f"{route} {page.share(counts, route)}" for route in page.ROUTES if counts[route])
    print(f"{name:20}{result:16} {shares}", *(textwrap.indent(d, "    ") for d in details if d), sep="\n", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.zoo", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="model", help="all by default; with names, no page is written")
    chosen, known = parser.parse_args(arguments).models, [*MODELS, *full_size.MODELS]
    if unknown := [name for name in chosen if name not in known]:
        parser.error(f"there is no {', '.join(unknown)}. The models are {', '.join(known)}")
    verdicts, sizes = {}, {}
    for name in chosen or known:
        if name in MODELS:
            verdicts[name] = MODELS[name], (verdict := judge(MODELS[name]))
            _show(name, f"{verdict.result} ({verdict.precision})", verdict.routes, [*verdict.loops, verdict.fault])
        else:
            counts, loops = full_size.routes(name)
            sizes[name] = full_size.MODELS[name].size, counts
            _show(name, f"{counts.total():,}", counts, loops)
    if not chosen:
        PAGE.write_text(page.markdown(verdicts, sizes))
    failed = [name for name, (_, verdict) in verdicts.items() if verdict.fault]
    if verdicts:
        print(f"{len(verdicts) - len(failed)} of {len(verdicts)} equal the loop.")
    if failed:
        print("These do not:", *failed)
    return bool(failed)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    sys.exit(main())
