"""Tell the user where a step's time has gone, what the run has gained, and what to change.

`steps` times each rank's own steps, and `timeline` joins those of all ranks. `summary` and `advice`
draw the conclusions, which `text` and `page` show. `Report` owns them for one run. Nothing here
changes a result.
"""

from lightning_rtx._report.link import measure_link
from lightning_rtx._report.report import Report, samples_of_call
from lightning_rtx._report.ring_report import report_on_ring
from lightning_rtx._report.summary import Counters, Setup
from lightning_rtx._report.timeline import Row

__all__ = [
    "Counters",
    "Report",
    "Row",
    "Setup",
    "measure_link",
    "report_on_ring",
    "samples_of_call",
]
