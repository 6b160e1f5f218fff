"""Self-contained HTML reports, built from a list of plain blocks.

    write_report("report.html", "Title", [Heading("Result"), Verdict("Yes."), Figure(figure)])

All text is shown as typed, and the page needs no network.
"""

from credmech.report.blocks import (
    Block,
    Bullets,
    Excerpt,
    Figure,
    Gallery,
    Heading,
    Links,
    NotRun,
    Paragraph,
    Picture,
    Table,
    Verdict,
)
from credmech.report.exhibits import write_tables_and_figures
from credmech.report.page import render_report, write_report

__all__ = [
    "Block",
    "Bullets",
    "Excerpt",
    "Figure",
    "Gallery",
    "Heading",
    "Links",
    "NotRun",
    "Paragraph",
    "Picture",
    "Table",
    "Verdict",
    "render_report",
    "write_tables_and_figures",
    "write_report",
]
