"""Every kind of background job. The list is in this layer because the handlers are in the layers above `jobs`."""

from gridarena.server.jobs.background import JobKind
from gridarena.server.jobs.probing import PROBE_SUBMISSION
from gridarena.server.lti.marks import SEND_MARKS
from gridarena.server.reports.rank_ranges import COMPUTE_RANK_RANGES
from gridarena.server.reports.renderings import RENDER_REPLAY

JOB_KINDS: list[JobKind] = [RENDER_REPLAY, COMPUTE_RANK_RANGES, SEND_MARKS, PROBE_SUBMISSION]
