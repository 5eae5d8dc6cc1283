"""Reading users' caption and feature files, and writing them as a data set."""
