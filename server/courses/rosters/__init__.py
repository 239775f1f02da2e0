"""Roster import from the CSV and .xlsx files that spreadsheets and learning management systems (LMS) save."""
