"""Requests and answers over a channel: `Server` and `Client`, the replay service and self-play."""
