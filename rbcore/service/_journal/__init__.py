"""The journal: files of changes, each of which is on disk before anybody is told of it."""
