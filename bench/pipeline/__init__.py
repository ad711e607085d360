"""The whole path of a row: from an actor, through a server, to a learner."""
