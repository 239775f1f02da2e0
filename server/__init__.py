"""The evaluation server: the Flask app, the SQL models, the competition rules and the job queue."""
