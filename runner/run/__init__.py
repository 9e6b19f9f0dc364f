"""One run: its request, folder and log, and a build function for each config group."""
