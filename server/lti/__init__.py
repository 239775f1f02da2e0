"""LTI 1.3 Advantage. Only `client` imports the packages of the `lti` extra."""
