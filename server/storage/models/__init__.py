"""The ORM models. A change here needs a revision in `migrations/versions`.

URLs and caches are keyed by the ids of users, challenges, suites and submissions, so those ids are never reused: a
`batch_alter_table` of these tables needs `sqlite_autoincrement`.
"""

from gridarena.server.storage.models.accounts import ROLES, Attempt, Course, FormerName, Staff, Student, Token, User
from gridarena.server.storage.models.base import Action, Base, SiteValue, Tombstone, utc_now
from gridarena.server.storage.models.behaviours import StoredBehaviour
from gridarena.server.storage.models.challenges import (
    Challenge,
    DisqualificationOverride,
    Member,
    Removal,
    SavedChoice,
    StoredSuite,
    Team,
    Version,
)
from gridarena.server.storage.models.jobs import BackgroundJob
from gridarena.server.storage.models.lti import LtiAssignment, LtiIdentity, LtiLink, LtiMark, LtiNonce, LtiPlatform
from gridarena.server.storage.models.paired_tests import StoredPairedTests
from gridarena.server.storage.models.renderings import Rendering
from gridarena.server.storage.models.submissions import (
    UNFINISHED,
    File,
    PriorityClass,
    Run,
    Score,
    Standing,
    Submission,
    WorkerRecord,
)

__all__ = [
    "ROLES",
    "UNFINISHED",
    "Action",
    "Attempt",
    "BackgroundJob",
    "Base",
    "Challenge",
    "Course",
    "DisqualificationOverride",
    "File",
    "FormerName",
    "LtiAssignment",
    "LtiIdentity",
    "LtiLink",
    "LtiMark",
    "LtiNonce",
    "LtiPlatform",
    "Member",
    "PriorityClass",
    "Removal",
    "Rendering",
    "Run",
    "SavedChoice",
    "Score",
    "SiteValue",
    "Staff",
    "Standing",
    "StoredBehaviour",
    "StoredPairedTests",
    "StoredSuite",
    "Student",
    "Submission",
    "Team",
    "Token",
    "Tombstone",
    "User",
    "Version",
    "WorkerRecord",
    "utc_now",
]
