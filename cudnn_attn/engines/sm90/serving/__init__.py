"""The forward of a serving step: any cache, with a group's heads in one tile and split keys."""
