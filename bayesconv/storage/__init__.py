"""Our own file formats, and how their earlier versions are read."""
