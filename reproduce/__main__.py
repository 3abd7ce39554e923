"""`make reproduce`: print the tables as Markdown, and draw the plots into build/reproduce."""

from functools import partial
from typing import Annotated

import typer

from reproduce import ranking, selection, synthetic, wide

PARTS = {
    "synthetic": synthetic.report,
    "mq2008": ranking.report,
    "alexp": selection.report,
    "wide": wide.report,
    "mslr": partial(ranking.report, "mslr"),
}


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=", ".join(PARTS))] = None,
) -> None:
    if unknown := set(parts or ()) - set(PARTS):
        raise typer.BadParameter(f"no part is named {unknown.pop()}; use {', '.join(PARTS)}")
    for part in parts or list(PARTS)[:-1]:
        for table in PARTS[part]():
            print(table, flush=True)


if __name__ == "__main__":
    typer.run(main)
