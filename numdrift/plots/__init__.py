"""The plots that copies of earlier notebooks use. They only pass a study's values on to `numdrift.figures`."""
