"""One function for each public verb: it checks its arguments and calls the packages that do the work."""
