"""Code that the trainers share: settings, environments, and the loop that validates, saves and resumes."""
