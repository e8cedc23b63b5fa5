"""The site's other software that fractions must work beside, such as Jobstats and pyxis."""
