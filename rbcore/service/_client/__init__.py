"""The actor's and the learner's end of a connection."""
