"""Courses, enrolment, teams, rosters and organisers' permissions."""
