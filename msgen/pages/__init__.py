"""The demo and the report. Their templates escape every value, so questions, labels and file names stay text."""
