"""Everything that needs a GPU, in calls of under 9 minutes that each go on from the last: `make gpu-report`."""
