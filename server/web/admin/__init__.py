"""The organisers' pages. Importing a module adds its routes to the `admin` blueprint."""

# ruff: noqa: F401
from gridarena.server.web.admin import (
    challenge_editor,
    course_pages,
    lms_pages,
    manage_pages,
    roster_pages,
    site_pages,
    user_pages,
)
from gridarena.server.web.admin.blueprint import admin
