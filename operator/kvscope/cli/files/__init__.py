"""The user's files, read and checked as kubectl and the API server would."""
