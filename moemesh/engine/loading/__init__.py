"""`moemesh.load`, stage by stage."""
