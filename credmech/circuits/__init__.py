"""Which heads and MLPs write an answer, and what feeds them: direct effects, paths and circuits."""
