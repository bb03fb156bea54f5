"""The records that cross between the client, a supervisor and its child."""
